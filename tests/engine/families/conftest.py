from functools import cache

import pytest

from tests.checkpoints import tiny_family


@pytest.fixture(scope="package")
def written(tmp_path_factory):
    """From a family's name to its tiny checkpoint, which no test may change."""
    return cache(lambda name, seed=0: tiny_family(tmp_path_factory.mktemp("family"), name, seed=seed))
