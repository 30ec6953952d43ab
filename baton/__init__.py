"""What a person types or imports: the commands, the launcher, the library, and the tools beside serving.

The names in `__all__` are public, as are those in `baton.trl`'s. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from baton.library.errors import BatonError, LaunchError, RequestError
    from baton.library.llm import LLM, AsyncLLM
    from baton.library.reply import Reply, ToolCall

__all__ = ["LLM", "AsyncLLM", "BatonError", "LaunchError", "Reply", "RequestError", "ToolCall"]

_MODULES = {"LLM": "llm", "AsyncLLM": "llm", "Reply": "reply", "ToolCall": "reply"}


def __getattr__(name: str) -> Any:
    """Every command imports this package, and none of them should wait for the library."""
    if name not in __all__:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    return getattr(import_module(f"baton.library.{_MODULES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
