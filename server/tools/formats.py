"""The ways in which model families write tool calls and reasoning, and the names that users know them by.

The parser, the grammar and the history all work from these descriptions. No other server code names a family.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from engine.errors import LaunchError
from engine.grammar.notation import Notation
from server.tools import prompts

T = TypeVar("T", "CallFormat", "ReasoningFormat")

NAME_CHARACTER = r"[A-Za-z0-9_.:/-]"  # OpenAI's, and those that MCP servers add
_TOKEN = re.compile(r"<[^<>%\n]+>|\[[A-Z_/]+\]")


@dataclass(frozen=True)
class Channels:
    """A reply is a series of messages. Each has a header, which names its channel and perhaps a function."""

    start: str  # then the role; the prompt has both for the first message
    role: str
    channel: str
    body: str  # ends the header
    end: str
    recipient: str  # then the namespace and the function's name
    namespace: str
    thought: str  # the channels' names
    aside: str
    answer: str

    def header(self, channel: str) -> str:
        return self.channel + channel + self.body


@dataclass(frozen=True)
class CallFormat:
    """Calls come in sections: the marker, the opener, calls with a separator between them, and the closer."""

    name: str
    marker: str
    head: str  # of a call, up to its arguments; %s is the function's name
    tail: str = ""
    opener: str = ""
    separator: str | None = None  # without one, each call has a section of its own
    closer: str = ""
    notation: Notation | None = None  # of the arguments, if that is not JSON
    channels: Channels | None = None  # then a call is a message, and the reply's last
    end_token: str = ""  # ends a reply of calls, though a checkpoint may not list it as an EOS
    numbered: tuple[str, str] | None = None  # the head goes on with the call's number in the chat, between these
    id_prefix: str = ""  # a numbered call's id is this and the head's text from the name to the number
    reserved: tuple[str, ...] = ()  # tokens that a client's text never becomes, though they may not be special

    # For a checkpoint that has the reserved tokens, but whose template shows no tools or is missing.
    tool_prompt: prompts.ToolPrompt | None = None
    template: str = ""

    # Patterns that tell the format from a template's writing of a call to `probe`.
    sign: str = "(?!)"
    prompt_sign: str = "(?!)"  # for a template that shows tools, but leaves it to the caller to write calls
    tools_key: str = ""  # the template reads the tools as JSON under this key of the system message
    short_ids: bool = False  # the template demands call ids of nine letters and digits

    # What models write besides.
    bare: bool = False  # a reply may begin with its calls, and leave out the marker
    other_markers: tuple[str, ...] = ()
    unmarked: tuple[str, ...] = ()  # beginnings of the head, which make a call anywhere without the marker
    name_markers: tuple[str, ...] = ()  # a call may be: its name, the first and an id, the second, its arguments

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """What a tokenizer may have as special tokens."""
        frame = self.head, *(self.numbered or ()), self.tail, self.closer, *self.other_markers, *self.name_markers
        notation = self.notation
        members = (notation.before_key, notation.after_key, notation.after_value, notation.quote) if notation else ()
        inner = tuple(each for each in self.reserved if each in self.marker and each != self.marker)
        return inner + _tokens_in((self.marker, *frame, *members), self.channels) or (self.marker,)

    @property
    def has_tagged_head(self) -> bool:
        """The function's name stands between tags, and its arguments follow as JSON."""
        return self.head.startswith("<") and not self.notation

    def frame(self, count: int = 1) -> str:
        """Calls as a model writes them, with a %s for each name and each arguments."""
        call = self.head + "0".join(self.numbered or ()) + "%s" + self.tail
        if self.separator is None:
            return "\n".join([self.marker + self.opener + call + self.closer] * count)
        return self.marker + self.opener + self.separator.join([call] * count) + self.closer

    def numbered_id(self, name: str, number: int) -> str:
        assert self.numbered
        return f"{self.id_prefix}{name}{self.numbered[0]}{number}"

    def written(self, name: str, arguments: str) -> str:
        return self.frame() % (name, arguments)


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    opener: str
    closer: str
    lead: str = ""  # what the model writes before the opener
    around_answer: tuple[str, str] = ("", "")
    channels: Channels | None = None
    efforts: tuple[str, ...] = ()  # if the model knows only some
    sign: str = ""  # in the template's source, if the opener and closer do not tell

    @cached_property
    def markers(self) -> tuple[str, ...]:
        return _tokens_in((self.opener, self.closer, *self.around_answer), self.channels) or (self.opener, self.closer)


def _tokens_in(texts: Iterable[str], channels: Channels | None) -> tuple[str, ...]:
    headers = (channels.start, channels.channel, channels.body, channels.end) if channels else ()
    return tuple(dict.fromkeys(_TOKEN.findall("\n".join((*texts, *headers)))))


_HEAD = '{"name": "%s", "arguments": '
_LIST = CallFormat("", "", _HEAD, "}", "[", ", ", "]")
_HARMONY = Channels(
    start="<|start|>",
    role="assistant",
    channel="<|channel|>",
    body="<|message|>",
    end="<|end|>",
    recipient="to=",
    namespace="functions.",
    thought="analysis",
    aside="commentary",
    answer="final",
)

HERMES = CallFormat(
    "hermes",
    "<tool_call>",
    _HEAD,
    "}",
    opener="\n",
    closer="\n</tool_call>",
    sign=r'<tool_call>\s*\{\s*"(name": ?"probe"|arguments": ?\{)',
    prompt_sign=r'<tool_call>\s*\{\s*"name"',
)
LLAMA = CallFormat(
    "llama3",
    "<|python_tag|>",
    '{"name": "%s", "parameters": ',
    "}",
    separator="; ",
    sign=r'\{"name": ?"probe", ?"parameters": ?\{"key"',
    bare=True,
)
# Mistral's tokenizers differ: SentencePiece has a space before the list, and the newer ones have no list.
MISTRAL = replace(
    _LIST,
    name="mistral",
    marker="[TOOL_CALLS]",
    sign=r"\[TOOL_CALLS\]\[",
    short_ids=True,
    name_markers=("[CALL_ID]", "[ARGS]"),
)
MISTRAL_SPACED = replace(MISTRAL, opener=" [", sign=r"\[TOOL_CALLS\] \[")
MISTRAL_NAMED = replace(
    MISTRAL, head="%s[ARGS]", tail="", opener="", separator=None, closer="", sign=r"\[TOOL_CALLS\]probe"
)
GRANITE = replace(
    _LIST,
    name="granite",
    marker="<|tool_call|>",
    sign=r'<\|tool_call\|>\[\{"name": ?"probe"[^<]*<\|end_of_text',
    prompt_sign=r"<\|start_of_role\|>(available_)?tools<",
    other_markers=("<tool_call>",),
)
PHI = replace(
    _LIST,
    name="phi",
    marker="<|tool_call|>",
    closer="]<|/tool_call|>",
    sign=r"\]<\|/tool_call\|>",
    prompt_sign=r"<\|/tool\|>",
    tools_key="tools",
)
PHI_PROMPTED = replace(_LIST, name="phi", marker="functools", sign=r"functools\[\{")  # by vLLM's template for it
QWEN_CODER = CallFormat(
    "qwen3_coder",
    "<tool_call>",
    "<function=%s>\n",
    "</function>",
    opener="\n",
    closer="\n</tool_call>",
    notation=Notation(before_key="<parameter=", after_key=">\n", after_value="\n</parameter>\n"),
    sign=r"<tool_call>\s*<function=probe>\s*<parameter=key>",
    unmarked=("<function=",),
)
GLM = CallFormat(
    "glm",
    "<tool_call>",
    "%s\n",
    closer="</tool_call>",
    notation=Notation(before_key="<arg_key>", after_key="</arg_key>\n<arg_value>", after_value="</arg_value>\n"),
    sign=r"<tool_call>probe\n<arg_key>",
)
GLM_UNSPACED = replace(  # from 4.7 on
    GLM,
    head="%s",
    notation=Notation(before_key="<arg_key>", after_key="</arg_key><arg_value>", after_value="</arg_value>"),
    sign="<tool_call>probe<arg_key>",
)
MINIMAX = CallFormat(
    "minimax_m2",
    "<minimax:tool_call>",
    '<invoke name="%s">\n',
    "</invoke>\n",
    opener="\n",
    separator="",
    closer="</minimax:tool_call>",
    notation=Notation(before_key='<parameter name="', after_key='">', after_value="</parameter>\n"),
    sign=r'<minimax:tool_call>\s*<invoke name="probe">',
)
GEMMA = CallFormat(
    "gemma4",
    "<|tool_call>",
    "call:%s",
    closer="<tool_call|>",
    notation=Notation(opener="{", after_key=":", separator=",", closer="}", quote='<|"|>', sorts_keys=True),
    end_token="<|tool_response>",
    sign=r"<\|tool_call>call:probe\{",
)
OLMO = CallFormat(
    "olmo3",
    "<function_calls>",
    "%s",
    separator="\n",
    closer="</function_calls>",
    notation=Notation(opener="(", after_key="=", separator=", ", closer=")"),
    sign=r"<function_calls>probe\(",
)
NEMOTRON = replace(  # before Nemotron 3, which writes Qwen3-Coder's
    _LIST, name="nemotron", marker="<TOOLCALL>", closer="]</TOOLCALL>", sign=r'<TOOLCALL>\[\{"name": ?"probe"'
)
DEEPSEEK_V3 = CallFormat(
    "deepseek_v3",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>%s\n```json\n",
    "\n```<｜tool▁call▁end｜>",
    separator="\n",
    closer="<｜tool▁calls▁end｜>",
    reserved=(
        *(f"<｜tool▁{what}▁{edge}｜>" for what in ("calls", "call", "outputs", "output") for edge in ("begin", "end")),
        "<｜tool▁sep｜>",
    ),
    tool_prompt=prompts.DEEPSEEK_V3_TOOLS,
    sign="function<｜tool▁sep｜>probe",
    prompt_sign="<｜tool▁outputs▁begin｜>",
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    head="<｜tool▁call▁begin｜>%s<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    separator="",
    tool_prompt=prompts.DEEPSEEK_V31_TOOLS,
    sign="probe<｜tool▁sep｜>",
    prompt_sign="(?!)",
)
DEEPSEEK_V32 = CallFormat(
    "deepseek_v32",
    "<｜DSML｜function_calls>",
    '<｜DSML｜invoke name="%s">\n',
    "</｜DSML｜invoke>\n",
    opener="\n",
    separator="",
    closer="</｜DSML｜function_calls>",
    notation=Notation(
        before_key='<｜DSML｜parameter name="',
        after_key='" string="',
        before_string='true">',
        before_other='false">',
        after_value="</｜DSML｜parameter>\n",
        empty="\n",
    ),
    reserved=("｜DSML｜",),
    tool_prompt=prompts.DEEPSEEK_V32_TOOLS,
    template=prompts.DEEPSEEK_V32_TEMPLATE,
    sign=r'<｜DSML｜function_calls>\s*<｜DSML｜invoke name="probe">',
)
KIMI = CallFormat(
    "kimi_k2",
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>functions.%s",
    "<|tool_call_end|>",
    separator="",
    closer="<|tool_calls_section_end|>",
    numbered=(":", "<|tool_call_argument_begin|>"),
    id_prefix="functions.",
    reserved=tuple(
        f"<|tool_{each}|>"
        for each in ("calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end")
    ),
    sign=r"<\|tool_call_argument_begin\|>\s*\{",
)
HARMONY = CallFormat(
    "harmony",
    "<|channel|>commentary to=functions.",
    "%s <|constrain|>json<|message|>",
    channels=_HARMONY,
    end_token="<|call|>",
    sign=r"to=functions\.probe.{0,40}<\|message\|>",
)

THINK = ReasoningFormat("think", "<think>", "</think>")
GLM_THINK = replace(THINK, lead="\n", sign=r"'\n<think></think>'")  # before 4.7
MISTRAL_THINK = ReasoningFormat("mistral", "[THINK]", "[/THINK]")
GEMMA_THINK = ReasoningFormat("gemma4", "<|channel>thought", "<channel|>")
GRANITE_THINK = ReasoningFormat(
    "granite", "<think>", "</think>", around_answer=("<response>", "</response>"), sign="<response></response>"
)
GRANITE_PROSE = ReasoningFormat("granite", "Here is my thought process:", "Here is my response:")  # 3.2's
HARMONY_THINK = ReasoningFormat(
    "harmony",
    _HARMONY.header(_HARMONY.thought),
    _HARMONY.end,
    channels=_HARMONY,
    efforts=("low", "medium", "high"),
    sign=_HARMONY.header(_HARMONY.answer),
)

# In the order in which their signs are tried.
KNOWN_CALLS = (
    *(HERMES, MISTRAL, MISTRAL_SPACED, MISTRAL_NAMED, LLAMA, GRANITE, PHI, PHI_PROMPTED),
    *(QWEN_CODER, GLM, GLM_UNSPACED, MINIMAX, GEMMA, OLMO, HARMONY),
    *(NEMOTRON, DEEPSEEK_V3, DEEPSEEK_V31, DEEPSEEK_V32, KIMI),
)
KNOWN_REASONING = GRANITE_THINK, GLM_THINK, THINK, MISTRAL_THINK, GEMMA_THINK, GRANITE_PROSE, HARMONY_THINK

# SGLang's spellings and vLLM's, with underscores for hyphens.
CALL_FORMATS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "granite4"), HERMES),
    **dict.fromkeys(("llama3", "llama3_json", "llama4_json"), LLAMA),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), QWEN_CODER),
    **dict.fromkeys(("glm45", "glm"), GLM),
    "glm47": GLM_UNSPACED,
    "minimax_m2": MINIMAX,
    **dict.fromkeys(("gpt_oss", "openai"), HARMONY),
    "gemma4": GEMMA,
    "granite": GRANITE,
    "olmo3": OLMO,
    "phi4_mini_json": PHI,
    "nemotron_json": NEMOTRON,
    **dict.fromkeys(("deepseekv3", "deepseek_v3"), DEEPSEEK_V3),
    **dict.fromkeys(("deepseekv31", "deepseek_v31"), DEEPSEEK_V31),
    **dict.fromkeys(("deepseekv32", "deepseek_v32"), DEEPSEEK_V32),
    "kimi_k2": KIMI,
    "mistral": MISTRAL,
}
REASONING_FORMATS = {
    **dict.fromkeys(("qwen3", "qwen3_thinking", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "olmo3"), THINK),
    **dict.fromkeys(("minimax", "minimax_m2", "minimax_append_think", "minimax_m2_append_think"), THINK),
    **dict.fromkeys(("kimi_k2", "nano_v3", "nemotron_3", "nemotron_v3"), THINK),
    **dict.fromkeys(("gpt_oss", "openai_gptoss"), HARMONY_THINK),
    "gemma4": GEMMA_THINK,
    "granite": GRANITE_PROSE,
    "mistral": MISTRAL_THINK,
    "none": None,
}


def template_for(tokens: Collection[str]) -> str:
    """For a checkpoint that has no chat template, if its added tokens tell how it was trained."""
    return next((each.template for each in KNOWN_CALLS if each.template and each.reserved[0] in tokens), "")


def chosen(flag: str, spelling: str | None, formats: Mapping[str, T | None], detected: T | None) -> T | None:
    key = (spelling or "auto").lower().replace("-", "_")
    if key != "auto" and key not in formats:
        raise LaunchError(f"{flag} must be one of auto, {', '.join(formats)}; got {spelling!r}")
    named = formats.get(key, detected)
    is_same = named and detected and named.name == detected.name
    return detected if is_same else named  # the template knows which kind of its family it is


# Other servers' --tokenizer-mode values that ask for what happens here anyway.
TOKENIZER_MODES = "auto", "hf", DEEPSEEK_V32.name
