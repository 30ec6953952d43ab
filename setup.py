"""Builds the cpu device's native library. Everything else about the package is in pyproject.toml."""

import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

native = runpy.run_path(str(Path(__file__).parent / "engine/device/cpu/build.py"))


class BuildNative(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"  # loaded with ctypes, so tied to no Python version

    def build_extension(self, ext: Extension) -> None:
        try:
            native["build"](Path(self.get_ext_fullpath(ext.name)))
        except native["NoCompilerError"] as error:
            print(f"warning: only the slow reference device will work, because {error}", file=sys.stderr)

    def copy_file(self, infile: str, outfile: str, *args: object, **kwargs: object) -> tuple[str, bool]:
        native["install"](Path(infile), Path(outfile))
        return outfile, True


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("engine.device.cpu._native", sources=[], optional=True)],
    cmdclass={"build_ext": BuildNative, "bdist_wheel": WheelForAnyPython},
)
