"""Spells the requests of a load as bodies: token ids, text or chat messages."""

from dataclasses import dataclass, field
from typing import Any, Literal

from baton.bench.load.request import Request
from baton.bench.reply import Reply

Form = Literal["ids", "text", "chat"]
History = list[Any] | str  # a conversation so far: its ids, its messages or its text

TOKEN_IDS = range(1000, 30000)  # within common vocabularies, and clear of their control tokens

# With a space in front, each is one token for common tokenizers, so text needs none to reach a length.
_WORDS = """
    air animal answer area art bank bed bird black blue boat body book box boy bridge car case child city class cloud
    cold color corn country cup dark day deep dog door dream earth east egg end eye face family farm field fire fish
    floor food foot forest friend game garden girl glass gold grass green ground group hand head heart hill home horse
    hour house ice idea iron island key king lake land letter light line map market milk money moon morning music name
    night north number oil page paper park plant rain red river road rock room salt sand school sea ship sky snow song
    sound south star stone story street sun table time town train tree wall water week west white wind window wood year
""".split()  # noqa: SIM905


def token_ids_below(vocab_size: int) -> range:
    """Control tokens are usually at one end of a vocabulary or the other."""
    return TOKEN_IDS if vocab_size >= TOKEN_IDS.stop else range(vocab_size // 16, vocab_size - vocab_size // 16)


@dataclass(frozen=True)
class Dialect:
    """How one server is spoken to."""

    form: Form = "ids"
    extended: bool = True  # it takes fields beyond OpenAI's, such as ignore_eos
    model: str | None = None
    token_ids: range = TOKEN_IDS
    wants_reply_ids: bool = False
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return "/chat/completions" if self.form == "chat" else "/completions"

    def prompt(self, request: Request, salt: str, history: Any = None) -> History:
        if self.form == "ids":
            return (history or []) + request.tokens(self.token_ids, salt)
        text = "".join(f" {_WORDS[index]}" for index in request.tokens(range(len(_WORDS)), salt))
        return (history or "") + text if self.form == "text" else [*(history or []), {"role": "user", "content": text}]

    def with_reply(self, prompt: Any, reply: Reply) -> History:
        if self.form == "chat":
            return [*prompt, {"role": "assistant", "content": reply.text}]
        return prompt + (reply.token_ids if self.form == "ids" else reply.text)

    def body(self, prompt: History, output_tokens: int) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "max_tokens": output_tokens, "temperature": 0}
        body["messages" if self.form == "chat" else "prompt"] = prompt
        if not self.extended:
            body["stream_options"] = {"include_usage": True}
        else:
            body["ignore_eos"] = True
            if self.wants_reply_ids and self.form == "ids":
                body["return_token_ids"] = True
        return {key: value for key, value in (body | self.extra).items() if value is not None}
