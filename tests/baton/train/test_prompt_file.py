import json

import pytest

from baton.train.prompt_file import parse_prompts
from engine.errors import LaunchError
from server.files import read_text

HELLO = [{"role": "user", "content": "Héllo"}]


def read(tmp_path, name, data):
    path = tmp_path / name
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(parse_prompts(path, read_text(path)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line", ["Héllo", '{"prompt": "Héllo"}'])
def test_files_from_any_editor(tmp_path, encoding, line):
    assert read(tmp_path, "p.txt", f"\r\n{line}\r\n \t\r\n{line} ".encode(encoding)) == [(2, HELLO), (4, HELLO)]


def test_text_may_look_like_the_start_of_json(tmp_path):
    assert read(tmp_path, "p.txt", "{x} is what?\n")[0][1][0]["content"] == "{x} is what?"


@pytest.mark.parametrize(
    "value",
    [
        "Héllo",
        HELLO,
        {"text": "Héllo", "prompt": None},
        {"instruction": "Héllo", "input": ""},
        {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Héllo"}]}]},
        {"conversations": [{"from": "Human ", "value": "Héllo"}, {"from": "gpt", "value": "Hi"}]},
    ],
)
def test_shapes_of_json(tmp_path, value):
    ((_, messages),) = read(tmp_path, "p.jsonl", json.dumps(value))
    assert [(each["role"], each["content"]) for each in messages] == [("user", "Héllo")]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"query": "a"}', "needs one of the keys"),
        (b'{"prompt": 3}', "a string or a list"),
        (b'{"prompt": " "}', "no text from the role 'user'"),
        (b'{"prompt": "\\ud800"}', "surrogates"),
        (b'{"messages": ["a"]}', "a role and content"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "must be text"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, problem):
    with pytest.raises(LaunchError, match=f"line 3: .*{problem}"):
        read(tmp_path, "p.jsonl", b'"fine"\n\n' + line)


@pytest.mark.parametrize(("indent", "lines"), [(None, [1, 1, 1]), (2, [2, 5, 6])])
def test_a_whole_file_may_be_one_json_list(tmp_path, indent, lines):
    text = json.dumps([{"instruction": "Héllo"}, "Héllo", HELLO], indent=indent)
    assert read(tmp_path, "p.json", text) == [(line, HELLO) for line in lines]
    with pytest.raises(
        LaunchError, match=f"line {lines[-1]}: .*not valid JSON" if not indent else "line 12: not valid"
    ):
        read(tmp_path, "p.json", text[:-1])


@pytest.mark.parametrize(
    "text",
    [
        'id,Prompt\n1,"Héllo"\n',
        "\ufeffid;prompt\r\n1;Héllo\r\n;\r\n",
        "text\tid\nHéllo\t1",
        "prompt,messages\nHéllo,\"[{'role': 'user', 'content': 'Héllo'}]\"",  # as pandas writes a chat data set
    ],
)
def test_a_table_gives_its_column_of_prompts(tmp_path, text):
    assert read(tmp_path, "p.CSV", text) == [(2, HELLO)]


def test_commas_need_no_quotes_in_a_tsv_of_one_column(tmp_path):
    assert read(tmp_path, "p.tsv", "prompt\na, b") == [(2, [{"role": "user", "content": "a, b"}])]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("id,query\n1,a", "names a column"),
        ("id,messages\n1,[]", "names a column"),
        ("prompt\na, b", "2: .* quotes"),
        ('prompt\na\n"never closed\nb\nc', "after line 2: not a valid table"),
        ('"id";"prompt"\n1;"To be" means?', "after line 1: not a valid table"),
    ],
)
def test_a_table_is_never_read_as_plain_text(tmp_path, text, problem):
    with pytest.raises(LaunchError, match=problem):
        read(tmp_path, "p.csv", text)


def test_an_empty_file(tmp_path):
    with pytest.raises(LaunchError, match="no prompts"):
        read(tmp_path, "p.txt", "\n \n")
