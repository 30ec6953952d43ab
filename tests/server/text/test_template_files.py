"""`--chat-template`, as people save and copy one."""

import json
from types import SimpleNamespace

import pytest

from engine.errors import LaunchError
from server.text.template import load_template

SOURCE = "{% for m in messages %}\n<é>\n{{ m.content }}{{ '\\n' }}{% endfor %}\n"


def rendered(folder, data):
    (folder / "file").write_bytes(data if isinstance(data, bytes) else data.encode())
    template = load_template(folder, SimpleNamespace(named_tokens={}, added_tokens=()), str(folder / "file"))
    return template.render([{"role": "user", "content": "Hi"}], True, {})


@pytest.mark.parametrize(
    "data",
    [
        SOURCE.replace("\n", "\r\n").encode("utf-16"),
        "\ufeff\ufeff" + SOURCE,
        "{% for m in messages %}{{ '<é>\\n' + m.content + '\\n' }}{% endfor %}",
        "{% for m in messages %}{{ '<é>}}\\n'.replace('}}', '') + m.content + '\\n' }}{% endfor %}",
        json.dumps(SOURCE),
        json.dumps({"eos_token": "e", "chat_template": SOURCE}, indent=2),
        json.dumps({"chat_template": [{"name": "default", "template": SOURCE}]}),
        json.dumps({"chat_template": [{"name": []}, {"name": "default", "template": SOURCE}]}),
    ],
)
def test_each_form_gives_the_same_prompt(tmp_path, data):
    assert rendered(tmp_path, data) == "<é>\nHi\n"


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (f"```jinja\n{SOURCE}```", "code fence"),
        (json.dumps(SOURCE)[1:-1], "give the JSON file"),
        (json.dumps({"template": SOURCE}), "not a Jinja template"),
        ("{{ messages" + "+(" * 500 + "1" + ")" * 500 + " }}", "nested too deeply"),
        ("{% for m in messages %}" * 30 + "{{ m }}" + "{% endfor %}" * 30, "nested too deeply"),
    ],
    ids=range(5),
)
def test_what_would_be_misread_is_refused(tmp_path, data, problem):
    with pytest.raises(LaunchError, match=problem):
        rendered(tmp_path, data)
