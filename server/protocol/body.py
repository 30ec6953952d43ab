"""The parts that a request's fields are declared with."""

from collections.abc import Iterator
from string import ascii_lowercase
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from engine.errors import RequestError, suggestion
from server.limits import MAX_NAME_CHARACTERS
from server.protocol import foreign

T = TypeVar("T")

# 0 asks for something in these, so one that is misplaced, misspelt or of another API must not be dropped in silence.
_ZERO_IS_ON = "temperature seed sampling_seed max_tokens max_new_tokens max_completion_tokens max_output_tokens"
_ZERO_IS_ON += " thinking_token_budget max_thinking_tokens prompt_logprobs random_seed max_tokens_to_sample"
_NO_SEPARATORS = str.maketrans("", "", "_- ")


def _letters(name: str) -> str:
    return name[:32].lower().translate(_NO_SEPARATORS)


def _slips(name: str) -> Iterator[str]:
    """The name, and each way to drop, add or change one letter, or to swap two."""
    for at in range(len(name) + 1):
        start, rest = name[:at], name[at:]
        yield start + rest[1:2] + rest[:1] + rest[2:]
        yield from (start + letter + end for letter in ("", *ascii_lowercase) for end in (rest, rest[1:]))


# A set, since a body may have a million names, and comparing each would take many seconds.
_ZERO_IS_ON_SPELLINGS = frozenset(slip for name in _ZERO_IS_ON.split() for slip in _slips(_letters(name)))


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _none_if_empty(value: Any) -> Any:
    return None if value in ("", {}, []) else value


OrEmpty = Annotated[T | None, BeforeValidator(_none_if_empty)]  # for a type that has no empty value of its own
Integer = Annotated[int, BeforeValidator(_whole)]  # JSON has one kind of number, so 16.0 will do
Items = Annotated[list[T], Field(fail_fast=True)]  # a long list of the wrong type costs one error, not millions
Priority = Annotated[Integer, Field(ge=-(2**63), lt=2**63)]  # lower is sooner
Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]


class Body(BaseModel):
    """A JSON object in a request. A field that it does not declare is refused unless it asks for nothing."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False, protected_namespaces=())

    harmless: ClassVar[frozenset[str]] = frozenset()  # cannot change a reply, whatever their value
    lacking: ClassVar[dict[str, tuple[Any, ...]]] = {}  # features we lack, each with its other ways to say "off"
    on_if_object: ClassVar[frozenset[str]] = frozenset()  # those of them that even {} turns on
    generates: ClassVar[bool] = False  # so it may have vLLM's and SGLang's fields

    def refuse_unsupported(self, path: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.harmless or (self.generates and name in foreign.IGNORED):
                continue
            on = _first_on(name, value, self.generates or bool(path))
            is_off = on is None and not (name in self.on_if_object and isinstance(value, dict))
            if self.generates and (refused := foreign.REFUSED.get(name)):
                if is_off or value in refused.neutral:
                    continue
                raise RequestError(path + name, f"is not supported: {refused.instead}")
            if is_off or value in self.lacking.get(name, ()):
                continue
            if on and on != name and _letters(on) in _ZERO_IS_ON_SPELLINGS:
                raise RequestError(path + name[:64], f"is not supported, so the {on[:64]} in it would be lost")
            near = None if name in self.lacking else suggestion(name[:64], type(self).model_fields)
            raise RequestError(path + name[:64], "is not supported" + (f"; did you mean {near}?" if near else ""))
        for name, value in self.__dict__.items():
            if value is None:  # as most are, and asking for a model's class is slow
                continue
            if isinstance(value, Body):
                value.refuse_unsupported(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Body):
                for index, each in enumerate(value):
                    each.refuse_unsupported(f"{path}{name}[{index}].")


def _first_on(name: str, value: Any, zero_counts: bool) -> str | None:
    """The name of the first value here that asks for something."""
    if isinstance(value, dict):
        return next((on for each in value.items() if (on := _first_on(*each, zero_counts)) is not None), None)
    if value or (zero_counts and type(value) in (int, float) and _letters(name) in _ZERO_IS_ON_SPELLINGS):
        return name
    return None
