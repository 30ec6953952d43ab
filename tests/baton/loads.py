from baton.bench.load.description import Load
from baton.bench.load.generate import LOAD_OPTIONS, build_load
from baton.options import parse_options


def load_of(values: dict[str, object]) -> Load:
    """As a command reads it from flags."""
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return build_load(parse_options("bench", flags, LOAD_OPTIONS, {}))
