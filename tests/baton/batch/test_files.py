"""A batch's files, as users save them and as kills leave them."""

import gzip
from contextlib import closing

import pytest

from baton.batch.input_file import InputFile
from baton.batch.output_file import OutputFile, Terms
from engine.errors import LaunchError

INPUT, MODEL = "1" * 16, "2" * 16
TERMS = Terms(256, "20250131")
TEXT = '{"custom_id":"é\u2028"}\n{"b":1}\n'


def read(path, data):
    path.write_bytes(data)
    with closing(InputFile(path)) as lines:
        return list(lines), lines.count, lines.digest


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\n\n \t\n\ufeff").encode(),
        b' {"custom_id": "\\u00e9\\u2028"} \n{ "b" : 1 }',
    ],
)
def test_how_an_input_was_saved_changes_nothing(data, tmp_path):
    clean = read(tmp_path / "clean", TEXT.encode())
    assert read(tmp_path / "saved", data) == clean and clean[:2] == (TEXT.encode().splitlines(), 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'[{"custom_id": "a"},\n{"custom_id": "b"}\n]', "is not JSON Lines; `jq -c"),
        (b'[\n  {"custom_id": "a"}\n]', "is not JSON Lines"),
        (b'{\n  "custom_id": "a"\n}', "is not JSON Lines"),
        (b"{'custom_id': 'a'}\n{}", "no line .* In the first, the line is not one whole JSON object"),
        (b'{"prompt": "a"}', "no line .* custom_id is required"),
        (gzip.compress(TEXT.encode(), mtime=0), "no line .* not UTF-8"),
    ],
)
def test_a_file_of_another_kind_is_refused_as_a_whole(data, message, tmp_path):
    with pytest.raises(LaunchError, match=message):
        read(tmp_path / "in", data)


def finish(path, terms=TERMS):
    """Gives how many rows it found."""
    with closing(OutputFile(path, INPUT)) as rows:
        rows.begin(MODEL, terms)
        for index in range(found := rows.count, 3):
            rows.append(rows.row(index, {"custom_id": "é" * 600 * (index == 1), "error": None}))
    return found


def test_an_output_cut_anywhere_is_finished_to_the_same_file(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    finish(path := tmp_path / "out")
    whole = path.read_bytes()
    for size in [*range(200), *range(200, len(whole), 97), len(whole) - 1, len(whole)]:
        path.write_bytes(whole[:size])
        terms = Terms(512, "20250201") if b"\n" in whole[:size] else TERMS  # with a row, the next day is like the first
        assert finish(path, terms) == whole[:size].count(b"\n") and path.read_bytes() == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole: b"notes", "line 1 of .* is not from run-batch"),
        (lambda whole: whole + b'{"id": 1}\n', "line 4 of .* is not from run-batch"),
        (lambda whole: whole.partition(b"\n")[2], "changed at line 1"),
        (lambda whole: whole.replace(b"null}", b"", 1), "changed at line 1"),
        (lambda whole: whole.replace(INPUT.encode(), b"3" * 16), "another input"),
        (lambda whole: whole.replace(MODEL.encode(), b"3" * 16)[:80], "other weights"),
        (lambda whole: whole.replace(b"0131_2", b"0201_2"), "changed at line 3"),
        (lambda whole: whole.replace(b"req_1_", b"req_2_"), "of this release"),
    ],
)
def test_a_file_that_is_not_this_jobs_is_left_alone(change, message, tmp_path):
    finish(path := tmp_path / "out")
    path.write_bytes(theirs := change(path.read_bytes()))
    with pytest.raises(LaunchError, match=message):
        finish(path)
    assert path.read_bytes() == theirs


def test_two_jobs_cannot_share_an_output(tmp_path):
    with closing(OutputFile(tmp_path / "out", INPUT)), pytest.raises(LaunchError, match="another job"):
        finish(tmp_path / "out")
