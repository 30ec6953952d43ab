"""`baton train-draft`: distils a draft head from a model's own replies."""

import os
import shlex
import signal
import time
from pathlib import Path

from baton.console import Progress, say
from baton.options import parse_options
from baton.options.option import SETTINGS, by_name, options_of, settings_besides
from baton.train.text import ModelText
from disagg.logs import start_logging
from engine.errors import LaunchError
from engine.settings import Settings, SettingsGroup, setting

_TARGET_SETTINGS = ("model_path", "chat_template", "device", "threads")
_PLAIN_LINE_SECONDS = 30


class Training(SettingsGroup):
    output: str = setting("", "A new or empty folder for the head, or one with an unfinished job.")
    minutes: float = setting(30.0, "Time for the whole job, earlier runs of it included.", positive=True)
    prompts: str | None = setting(None, "A file with a prompt on each line, as text or JSON. Default: the model's.")
    draft_vocab_size: int | None = setting(
        None, "Tokens that the head can draft. Default: enough for most replies.", low=2
    )
    enable_multi_layer_eagle: bool = setting(False, "Give the head a separate layer for each draft step.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output:
            raise LaunchError("no output given: pass --output with a folder for the head")


def parse(arguments: list[str]) -> tuple[Training, Settings]:
    """A config file may also hold the server's settings, so that one serves both."""
    options = [*(each for each in SETTINGS if each.name in _TARGET_SETTINGS), *options_of(Training)]
    given = parse_options("train-draft", arguments, options, unused=settings_besides(options))
    return given.build(Training), given.without(by_name(options_of(Training))).settings()


def run(arguments: list[str]) -> None:
    started, (training, settings) = time.monotonic(), parse(arguments)
    multi_layer, output, seconds = training.enable_multi_layer_eagle, Path(training.output), 60 * training.minutes
    text = ModelText(settings.model)
    prompts = text.encode_file(Path(training.prompts)) if training.prompts else None

    # Read as torch loads. By default its threads spin for so long that training on a busy machine is ten times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from baton.train.job import Order, train_draft

    start_logging("warning", "train-draft")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    order = Order(settings, output.expanduser(), seconds, multi_layer, prompts, training.draft_vocab_size)

    def show(phase: str, spent: float, detail: str) -> None:
        line = f"[{_minutes(spent)} of {_minutes(seconds)}] {phase}" + (f": {detail}" if detail else "")
        progress.write(line, stage=(phase, spent // _PLAIN_LINE_SECONDS))

    try:
        with Progress() as progress:
            report = train_draft(order, text, show, started=started)
    except KeyboardInterrupt:
        say("Stopped. The same command goes on from here.")
        raise
    print(
        f"Wrote {output} in {_minutes(report.seconds)}: {report.steps:,} training steps on {report.reply_tokens:,}"
        f" tokens of replies, with a draft vocabulary of {report.draft_vocab_size:,}."
    )
    if report.accepted_length is None:
        print("No time was left to measure the accepted length.")
    else:
        print(
            f"Accepted length: {report.accepted_length:.2f} tokens per step"
            f" ({report.held_out_prompts} held-out prompts, greedy, {report.draft_steps} drafts per step)."
        )
    algorithm = "EAGLE --enable-multi-layer-eagle" if multi_layer else "EAGLE3"
    print(
        f"  baton serve --model-path {shlex.quote(settings.model.model_path)} --speculative-algorithm {algorithm}"
        f" --speculative-draft-model-path {shlex.quote(str(order.output))}"
    )


def _minutes(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"
