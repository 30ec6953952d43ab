import json
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from engine.errors import LaunchError, RequestError
from engine.weights.files import model_folder
from server.text.template import ChatTemplate, load_template
from server.text.tokenizer import Tokenizer
from tests.fleet import SMALL_MODEL

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "Café?"},
    {"role": "assistant", "content": "end"},
]

WITH_EVERY_HELPER = """{{ bos_token }}{{ strftime_now('%%') }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {% if loop.index > 5 %}{% break %}{% endif %}
{% endfor %}
{{ messages[0] | tojson(indent=2) }}
{% if tools is none and add_generation_prompt %}{{ mood }}{% endif %}
"""


@pytest.fixture(scope="module")
def tokenizer() -> Tokenizer:
    return Tokenizer(model_folder(SMALL_MODEL, weights=False))


@pytest.mark.parametrize("source", [None, WITH_EVERY_HELPER], ids=["the model's", "every helper"])
def test_rendering_matches_transformers(tokenizer: Tokenizer, source: str | None) -> None:
    source = source or tokenizer.config["chat_template"]
    (expected,), _ = render_jinja_template(
        [MESSAGES], chat_template=source, add_generation_prompt=True, bos_token="<|im_start|>", mood="calm"
    )
    assert ChatTemplate(source, "", tokenizer.named_tokens).render(MESSAGES, True, {"mood": "calm"}) == expected


def test_the_clock_is_utc_in_any_time_zone(monkeypatch: pytest.MonkeyPatch) -> None:
    template, hour = ChatTemplate("{{ strftime_now('%F %H') }}", "", {}), "%F %H"
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-14")
        time.tzset()
        before, text, after = datetime.now(UTC), template.render(MESSAGES, True, {}), datetime.now(UTC)
    time.tzset()
    assert text in (before.strftime(hour), after.strftime(hour))


def test_a_request_can_fix_the_clock() -> None:
    template = ChatTemplate("{{ strftime_now('%d %b %Y, %H:%M') }}", "", {})
    assert template.render(MESSAGES, True, {"strftime_now": "2025-01-31"}) == "31 Jan 2025, 00:00"
    assert template.render(MESSAGES, True, {"strftime_now": "2025-01-31T23:30-08:00"}) == "31 Jan 2025, 23:30"
    for wrong in ("01/02/2025", 20250131):
        with pytest.raises(RequestError, match="strftime_now must be like"):
            template.render(MESSAGES, True, {"strftime_now": wrong})


def test_an_unfinished_message_is_cut_at_its_own_end(tokenizer: Tokenizer) -> None:
    template = ChatTemplate(tokenizer.config["chat_template"], "", {})
    assert template.render_unfinished(MESSAGES, {}).endswith("<|im_start|>assistant\nend")


@pytest.mark.parametrize("edit", ["", " | trim", ".rstrip()", ".lstrip()"])
@pytest.mark.parametrize("text", ["The answer is", "The answer is ", " Steps:\n\n", " ", ""])
def test_an_unfinished_message_keeps_the_white_space_that_transformers_keeps(edit: str, text: str) -> None:
    source = "{% for m in messages %}{{ m.role }}: {{ m.content" + edit + " }}</s>{% endfor %}"
    messages = [*MESSAGES[:2], {"role": "assistant", "content": text}]
    (expected,), _ = render_jinja_template([messages], chat_template=source, continue_final_message=True)
    assert ChatTemplate(source, "", {}).render_unfinished(messages, {}) == expected


def test_reasoning_has_the_names_that_transformers_gives_it() -> None:
    source, messages = "{{ messages | tojson }}", [{"role": "assistant", "content": "", "reasoning_content": "hm"}]
    (expected,), _ = render_jinja_template([messages], chat_template=source)
    assert ChatTemplate(source, "", {}).render(messages, True, {}) == expected


def test_named_templates_are_found_where_transformers_saves_them(tmp_path: Path) -> None:
    theirs = AutoTokenizer.from_pretrained(model_folder(SMALL_MODEL, weights=False))
    theirs.chat_template = {"default": "{{ messages | length }}", "tool_use": "{{ tools | length }} tool", "rag": "no"}
    theirs.save_pretrained(tmp_path)
    template = load_template(tmp_path, Tokenizer(tmp_path), None)
    for tools, expected in ((None, "3"), ([{"name": "f"}], "1 tool")):
        assert theirs.apply_chat_template(MESSAGES, tools, tokenize=False) == expected
        assert template.render(MESSAGES, True, {"tools": tools}) == expected


def test_developer_is_system_unless_the_template_knows_it() -> None:
    messages = [{"role": "developer", "content": ""}]
    assert ChatTemplate("{{ messages[0].role }}", "", {}).render(messages, True, {}) == "system"
    assert ChatTemplate("{{ messages[0].role == 'developer' }}", "", {}).render(messages, True, {}) == "True"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_failing_template_refuses_the_request(source: str, cause: str) -> None:
    with pytest.raises(RequestError, match=f"^messages .*{cause}"):
        ChatTemplate(source, "", {}).render(MESSAGES, True, {})


def test_where_a_template_is_found(tmp_path: Path) -> None:
    (tmp_path / "tokenizer.json").symlink_to(model_folder(SMALL_MODEL, weights=False) / "tokenizer.json")

    def rendered(override: str | None = None) -> str | None:
        template = load_template(tmp_path, Tokenizer(tmp_path), override)
        return template and template.render(MESSAGES, True, {})

    assert rendered() is None
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "config {{ eos_token }}"}]
    config = {"chat_template": named, "eos_token": {"content": "</s>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert rendered() == "config </s>"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert rendered() == "file"
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "mine").write_bytes("é\r\n{{ messages | length }}\r\n".encode(encoding))
        assert rendered(str(tmp_path / "mine")) == "é\n3"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        (b"chatml", "not a Jinja template"),
        (b"{{ messages }}\n{% if %}", "line 2"),
        (b"\xe9", "UTF-8"),
    ],
)
def test_a_bad_template_file_stops_the_launch(
    tmp_path: Path, tokenizer: Tokenizer, content: bytes | None, cause: str
) -> None:
    if content:
        (tmp_path / "mine").write_bytes(content)
    with pytest.raises(LaunchError, match=cause):
        load_template(tmp_path, tokenizer, str(tmp_path / "mine"))


@pytest.mark.parametrize("lookup", ["b.role", "b['role']"])
def test_a_template_that_rereads_the_conversation_is_stopped_by_a_count(monkeypatch, lookup):
    monkeypatch.setattr("server.text.sandbox.MAX_LOOKUPS", 100)
    source = "{% for a in messages %}{% for b in messages %}{{ " + lookup + " }}{% endfor %}{% endfor %}"
    template, message = ChatTemplate(source, "given", {}), {"role": "user", "content": ""}
    with pytest.raises(RequestError, match="over 100 fields; send fewer"):
        template.render([message] * 11, False, {})
    assert template.render([message] * 10, False, {}) == "user" * 100  # each prompt has its own count
