import json
import subprocess
import sys

import pytest

from baton.cli import main
from baton.train.text import ModelText
from engine.settings import ModelSettings
from server.generation.conversation import Conversation
from tests.server.dialects import ID, served_model

# The command's real code, on a clock that moves when it is read, so that a slow machine gets as far as a fast one.
COMMAND = """
import functools, itertools, sys
from baton.train import job
from baton.cli import main

real, clock = job.train_draft, functools.partial(next, itertools.count(0, 0.02))
job.train_draft = lambda order, text, on_progress, started: real(order, text, on_progress, clock)
sys.exit(main())
"""


@pytest.mark.slow
def test_a_run_with_prompts_that_the_model_writes(target, tmp_path):
    (tmp_path / "baton.yaml").write_text("draft_vocab_size: 128\nminutes: 99\nport: 1234\n")
    flags = f"--model {target} --output head --minutes 0.4 --config baton.yaml --threads 1".split()
    command = [sys.executable, "-c", COMMAND, "train-draft", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "Accepted length: 1." in done.stdout
    assert "--speculative-algorithm EAGLE3 --speculative-draft-model-path head" in done.stdout
    assert "of 0:24] Training: step 1," in done.stderr and "\x1b" not in done.stderr
    assert json.loads((tmp_path / "head" / "config.json").read_text())["draft_vocab_size"] == 128


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "pass --output"),
        ("--output head --minutes 0", "--minutes must be a number above 0"),
        ("--output head --minutes nan", "--minutes must be a number"),
        ("--output head --prompts absent.txt", "cannot read absent.txt"),
        ("--output head --epochs 3", "--epochs"),
    ],
)
def test_bad_flags_are_one_line_and_make_no_folder(target, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["train-draft", "--model-path", str(target), *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_prompts_get_the_ids_that_the_server_gives_them(tmp_path):
    model, path = served_model(tmp_path, "plain"), tmp_path / "prompts.jsonl"
    parts = [{"type": "text", "text": each} for each in ("Rain", "", "4 degrees")]
    chats = [{"messages": [{"role": "user", "content": each}]} for each in ("What is <b> or <eos>?", parts)]
    path.write_text("\n".join(map(json.dumps, chats)))
    text = ModelText(ModelSettings(model_path=str(tmp_path)))
    served = [model.chat_encoder.encode(Conversation.model_validate(each).text(model)) for each in chats]
    assert text.encode_file(path) == served and ID["<eos>"] not in served[0]
    assert [id for id in text.encode_opener("Why <b>") if id >= 256] == [ID["<turn>"]]
