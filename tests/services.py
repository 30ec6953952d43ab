"""The servers that `make services` installs."""

import os
import shutil

from tests.deployment import ROOT, lacking


def program(name):
    path = os.pathsep.join([str(ROOT / "build/services/bin"), os.environ["PATH"]])
    return shutil.which(name, path=path) or lacking(f"{name}, which `make services` installs")
