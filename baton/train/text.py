"""Between text and a model's tokens, for the prompts that a head is trained on."""

from pathlib import Path

from baton.json_file import at_line
from baton.train.prompt_file import Messages, parse_prompts
from engine.errors import LaunchError, RequestError
from engine.settings import ModelSettings
from engine.weights.files import model_folder
from server.files import read_text
from server.model import ServedModel

_BREAK = "\ue000"  # a private character that marks where a rendered conversation is cut off


class ModelText:
    """Text as the server would give it to the model. Without a chat template, a prompt is its text alone."""

    def __init__(self, settings: ModelSettings) -> None:
        model = ServedModel(settings, model_folder(settings.model_path, weights=False))
        self._tokenizer, self._template, self.eos_ids = model.tokenizer, model.template, model.eos_ids
        self._chat_encoder, self._vocab_size = model.chat_encoder, model.config.vocab_size

    def encode_opener(self, opener: str) -> list[int]:
        """A conversation that breaks off inside the user's first message."""
        text = self._render([{"role": "user", "content": opener + _BREAK}])
        return self._encode(text[: len(text.partition(_BREAK)[0])])  # only a slice keeps the template's marks

    def encode_chat(self, messages: Messages) -> list[int]:
        return self._encode(self._render(messages))

    def decode(self, ids: list[int]) -> str:
        shown = (id for id in ids if id not in self._tokenizer.special_ids and id not in self.eos_ids)
        return b"".join(map(self._tokenizer.token_bytes, shown)).decode(errors="ignore")

    def encode_file(self, path: Path) -> list[list[int]]:
        prompts = []
        for line, messages in parse_prompts(path, read_text(path)):
            with at_line(path, line):
                prompts.append(self.encode_chat(messages))
        return prompts

    def _render(self, messages: Messages) -> str:
        if self._template is None:
            return "\n\n".join(each["content"] for each in messages)
        try:
            return self._template.render(messages, True, {})
        except RequestError as error:
            raise LaunchError(str(error)) from None

    def _encode(self, text: str) -> list[int]:
        ids = self._chat_encoder.encode(text) if self._template else self._tokenizer.encode(text)
        if not ids or max(ids) >= self._vocab_size:
            raise LaunchError(f"the tokenizer gives no tokens, or tokens that the model lacks, for {text[:60]!r}")
        return ids
