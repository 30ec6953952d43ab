"""xgrammar's C++ library, without its Python package.

That package imports torch and transformers: over a second with the GIL held, which running streams would feel.
"""

import importlib.util
import os
import re
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

_lock = threading.Lock()
_loaded: list[ModuleType] = []


def library() -> ModuleType:
    """The classes that xgrammar generates from its C++ ones. They take every argument, by position."""
    with _lock:
        if not _loaded:
            _loaded.append(_load())
    return _loaded[0]


def _load() -> ModuleType:
    os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")  # or it may compile an extension for torch's tensors
    from tvm_ffi.libinfo import load_lib_module

    package = importlib.util.find_spec("xgrammar")
    if package is None or package.origin is None:
        raise ImportError("xgrammar is not installed")
    folder = Path(package.origin).parent
    load_lib_module("xgrammar", "xgrammar_bindings", extra_lib_paths=[folder])
    spec = importlib.util.spec_from_file_location("xgrammar_native", folder / "tvm_ffi_binding" / "_ffi_api.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compiled(text: str, is_structural_tag: bool, vocabulary: Any) -> Any:
    """Runs with the GIL released."""
    compiler = library().GrammarCompiler(vocabulary, 1, False, -1, False)  # one thread, no cache of its own
    if is_structural_tag:
        return compiler.compile_structural_tag(text)
    return compiler.compile_grammar_from_strings(text, "root")


def complaint(error: Exception) -> str:
    """One line, without the time and the C++ source position that xgrammar puts first."""
    text = re.sub(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?", "", str(error))
    return " ".join(text.split())[:300] or type(error).__name__
