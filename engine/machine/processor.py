"""Which processor this is, for code that picks its arithmetic by more than the instruction set."""

from pathlib import Path

from engine.machine.cgroups import read_if_there

_KEYS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")  # x86's, and Arm's


def processor_model(root: Path = Path("/")) -> str:
    lines = (line.partition(":") for line in read_if_there(root / "proc/cpuinfo").partition("\n\n")[0].splitlines())
    return "-".join(value.strip() for key, _, value in lines if key.strip() in _KEYS)
