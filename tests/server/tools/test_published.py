"""The published templates and tokenizers of small models, against what transformers makes of them."""

from datetime import datetime
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from engine.settings import ModelSettings
from engine.weights.files import model_folder
from server.model import ServedModel
from server.tools import formats
from tests.server.tools.test_dialects import ASK, HISTORY, request

_SIZE, _PING = '{"name": "size", "arguments": {"n": 3}}', '{"name": "ping", "arguments": {}}'
_TAGGED = f"<tool_call>\n{_SIZE}\n</tool_call>\n<tool_call>\n{_PING}\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "calls", "reasoning", "written"),
    [
        ("HuggingFaceTB/SmolLM3-3B", formats.HERMES, formats.THINK, _TAGGED),
        ("ibm-granite/granite-4.0-350m", formats.HERMES, None, _TAGGED),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", formats.GRANITE, None, f"<|tool_call|>[{_SIZE}, {_PING}]"),
    ],
    ids=["smollm3", "granite4", "granite3"],
)
@pytest.mark.slow_except("granite3")
def test_the_prompt_is_the_templates_own(monkeypatch, name, calls, reasoning, written):
    monkeypatch.setattr(
        "transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: datetime(2025, 1, 31))
    )
    folder = model_folder(name, weights=False)
    model = ServedModel(ModelSettings(), folder)
    assert (model.dialect.calls, model.dialect.reasoning, model.dialect.built_in) == (calls, reasoning, False)
    ours = request(messages=HISTORY, chat_template_kwargs={"strftime_now": "2025-01-31"})
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [ASK, {"role": "assistant", "content": written}, *HISTORY[2:]],
        tools=[tool.for_template() for tool in ours.tools],
        add_generation_prompt=True,
    )
    assert model.chat_encoder.encode(ours.text(model)) == theirs["input_ids"]
