"""Installs each tool over this environment's torch, and has it write its cases in a process of its own."""

import os
import shutil
import subprocess
import sys
import traceback
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build/quantizers"
DEADLINE_SECONDS = 900
# By the module that uses it. These need different releases of transformers, so none can be a dev dependency.
PACKAGES = {
    "llm_compressor": "llmcompressor==0.15.0 compressed-tensors==0.20.1 transformers==5.21.0 auto-round==0.16.1 "
    "loguru==0.8.0 nvidia-ml-py==13.620.70 py-cpuinfo==9.0.0",
    "llm_compressor_0_9": "llmcompressor==0.9.0 compressed-tensors==0.13.0 transformers==4.57.3 auto-round==0.9.2 "
    "loguru==0.7.3 nvidia-ml-py==13.590.44 py-cpuinfo==9.0.0 threadpoolctl==3.8.0 huggingface_hub==0.36.2 "
    "tokenizers==0.22.1 datasets==4.4.1",
    "model_opt": "nvidia-modelopt==0.49.0 transformers==5.23.0 omegaconf==2.4.0 pulp==3.3.2 nvidia-ml-py==13.620.70",
    "auto_awq": "autoawq==0.2.9 transformers==4.51.3 huggingface_hub==0.36.2 tokenizers==0.21.4 datasets==4.4.1",
    "gptq_model": "gptqmodel==7.7.0 defuser==0.0.28 device-smi==0.5.7 logbar==0.4.15 threadpoolctl==3.8.0 "
    "tokenicer==0.0.14 torchao==0.18.0",
}
_SETTINGS = {"GPTQMODEL_DISABLE_PACK_EXT": "1", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}  # nothing compiles
_SETTINGS |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "GPTQMODEL_CPU_WORKERS": "2"}


def cases(tool):
    return import_module(f"tests.quantizers.{tool}").CASES


def installed(tool):
    folder = FOLDER / "packages" / tool
    if not (record := folder / "requirements.txt").exists() or record.read_text() != PACKAGES[tool]:
        shutil.rmtree(folder, ignore_errors=True)
        flags = "--quiet", "--no-deps", "--no-compile", "--no-build-isolation", "--target", folder
        command = sys.executable, "-m", "pip", "install", *flags, *PACKAGES[tool].split()
        subprocess.run(command, check=True, timeout=DEADLINE_SECONDS)
        record.write_text(PACKAGES[tool])
    return folder


def run(tool, *arguments):
    """Python, with the tool."""
    env = os.environ | _SETTINGS | {"PYTHONPATH": f"{installed(tool)}{os.pathsep}{ROOT}"}
    subprocess.run([sys.executable, *arguments], check=True, env=env, cwd=FOLDER, timeout=DEADLINE_SECONDS)


def written(tool, name):
    """The quantized folder and the plain one. Importing a tool is slow, so it writes all that are missing at once."""
    root = FOLDER / "written" / tool / name
    if not root.exists():
        run(tool, "-m", __name__, tool)
    assert not (failure := root / "failure.txt").exists(), failure.read_text()
    return root / "quantized", root / "plain"


def _write_missing(tool):
    from tests.quantizers.writing import write

    for name, case in cases(tool).items():
        if not (root := FOLDER / "written" / tool / name).exists():
            root.mkdir(parents=True)
            (failure := root / "failure.txt").write_text("the tool ended its process")
            try:
                write(case, root)
                failure.unlink()
            except Exception:
                failure.write_text(traceback.format_exc())


if __name__ == "__main__":
    _write_missing(sys.argv[1])
