"""Jinja's sandbox, made to carry the marks of `server.text.authored` through whatever a template does to text."""

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from jinja2 import Template, TemplateRuntimeError, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from server.text.authored import Authored, Spellings, added, joined, own
from server.text.tracing import traced

# Some templates reread the conversation for each message. A count, unlike a deadline, refuses alike on every router.
MAX_LOOKUPS = 5_000_000  #: Fields and items that a chat template may look up for one prompt

# These pass their items on as they are. Templates use them on the whole conversation, once for each message.
_SELECTING = frozenset(
    {"attr", "count", "d", "default", "first", "items", "last", "length", "list", "map"}
    | {"reject", "rejectattr", "select", "selectattr"}
)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset("+*%")
    concat = staticmethod(joined)

    def __init__(self, tokens: Spellings, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        self._tokens, self._render = tokens, threading.local()
        every = self.filters | filters
        self.filters = {name: each if name in _SELECTING else self._traced(each) for name, each in every.items()}
        safe = every["safe"]  # it gives a Markup, which has no marks
        self.filters["safe"] = lambda value: value if isinstance(value, str) and tokens.has_own(value) else safe(value)
        self.filters["~"] = lambda parts: joined(own(str(each)) if type(each) is int else str(each) for each in parts)

    def load(self, source: str) -> Template:
        template = self.from_string(_MarkLiterals(self).visit(self.parse(source)).set_environment(self))
        template.globals = dict(template.globals)  # each render copies them, and a ChainMap is slow to copy
        return template

    def render(self, template: Template, variables: dict[str, Any]) -> str:
        self._render.lookups = 0
        return template.render(variables)

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._count_lookup()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._count_lookup()
        return super().getitem(obj, argument)

    def _count_lookup(self) -> None:
        self._render.lookups = lookups = getattr(self._render, "lookups", 0) + 1  # compiling folds some constants
        if lookups > MAX_LOOKUPS:
            raise TemplateRuntimeError(f"it would look up over {MAX_LOOKUPS:,} fields; send fewer messages or tools")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and type(left) in (str, Authored) and type(right) in (str, Authored):
            return added(left, right)
        if isinstance(left, str) or isinstance(right, str):
            return traced(self._tokens, self.binop_table[operator], [left, right], {})
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__dict__", {}).get("__wrapped__", function)  # the sandbox wraps str.format
        call = partial(super().call, context)
        if not isinstance(text := getattr(method, "__self__", None), str):
            return call(function, *arguments, **options)

        def operation(text: str, /, *arguments: Any, **options: Any) -> Any:
            return call(self.getattr(text, method.__name__), *arguments, **options)

        given = {name: value for name, value in options.items() if name not in ("_loop_vars", "_block_vars")}
        return traced(self._tokens, operation, [text, *arguments], given)

    def _traced(self, filter: Callable[..., Any]) -> Callable[..., Any]:
        leading = int(hasattr(filter, "jinja_pass_arg"))  # Jinja gives some filters its context first

        @wraps(filter)
        def marking(*arguments: Any, **options: Any) -> Any:
            return traced(self._tokens, partial(filter, *arguments[:leading]), list(arguments[leading:]), options)

        return marking


class _MarkLiterals(NodeTransformer):
    """The compiler would write each literal into Python source, where it would be a plain `str`."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        return self._literal(node.value, node) if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:
        return self._literal(node.data, node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        parts = nodes.List(list(map(self.visit, node.nodes)))
        return nodes.Filter(parts, "~", [], [], None, None).set_lineno(node.lineno)

    def _literal(self, text: str, node: nodes.Node) -> nodes.Expr:
        name = f"literal_{len(vars(self._sandbox))}"
        setattr(self._sandbox, name, own(text))
        return nodes.EnvironmentAttribute(name, lineno=node.lineno)
