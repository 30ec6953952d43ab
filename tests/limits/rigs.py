"""The processes that limits are tried on, and the cap on their memory."""

import json
import os
import re
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from resource import RLIMIT_DATA

import psutil

from baton.launch.network import raise_file_limit
from tests.checkpoints import tiny_model
from tests.fleet import Fleet
from tests.limits.case import RESPONSES, TEXT
from tests.server.mocked import mocked_fleet

VOCAB, CONTEXT = 4352, 70_000  # more than any list of ids may hold, and enough to raise the limit on a text
MASK_BYTES = 1 << 20  # at the default, a reply's JSON would take gigabytes

_WORKER_STACKS = (
    256  # MiB, never touched: any thread that a worker starts gets a stack that is deep enough for grammars
)
_PATIENT = "--worker-timeout", 600, "--client-timeout", 600
_TEMPLATE = """
{%- for _ in range(rounds | default(0)) %}{% for _ in range(1000) %}{% if messages[0] %}{% endif %}{% endfor %}
{%- endfor %}{% for _ in range(more | default(0)) %}{% if messages[0] %}{% endif %}{% endfor %}
{%- if tools and not brief %}{{ tools | tojson }}{% endif %}
{%- if rounds %}a{% else %}{% for m in messages %}{{ m.role }}: {{ m.content }}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}{% endif %}"""


class Rigs(ExitStack):
    """Each starts when it is first needed. Its method gives it for one case, with MiB of stacks for each pid."""

    def __init__(self, tiny, folder):
        super().__init__()
        self.tiny, self.folder = tiny, folder
        raise_file_limit()

    def served(self):
        """A router and a real worker."""
        return _unharmed(self._served)

    def mocked(self):
        """A router, and a worker that computes nothing, for prompts of up to a million tokens."""
        return _unharmed(self._mocked)

    @contextmanager
    def bare(self, *flags, patience=_PATIENT):
        """A new router with no worker, for a model with a short context."""
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            flags = "--worker-endpoint", (endpoint := f"ipc://{folder}/router"), *patience, *flags
            with Fleet(self.tiny, *flags, command="router") as router:
                router.model, router.endpoint = self.tiny, endpoint
                yield router, {router.process.pid: 0}
                assert router.get("/health").status_code == 200 and "Traceback" not in router.log()

    @contextmanager
    def own(self):
        """This process, for a case that starts its own, or for a bound that nothing outside a rank can see."""
        yield self, {os.getpid(): 0}

    @cached_property
    def model(self):
        folder = tiny_model(self.folder / "model", vocab_size=VOCAB, max_position_embeddings=CONTEXT)
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": _TEMPLATE}))
        return folder

    @cached_property
    def _served(self):
        flags = "--prefill-workers", 0, "--threads", 1, "--max-total-tokens", CONTEXT, "--tool-call-parser", "hermes"
        masks = "--max-mask-bytes", MASK_BYTES, "--max-total-mask-bytes", 2 * MASK_BYTES
        fleet = self.enter_context(Fleet(self.model, *flags, *masks, *_PATIENT))
        fleet.model, fleet.folder = self.model, self.folder
        return fleet

    @cached_property
    def _mocked(self):
        fleet, _ = self.enter_context(mocked_fleet(self.model, "--tool-call-parser", "hermes", *_PATIENT))
        # A long prompt starts threads, whose untouched stacks would count against whichever case came first.
        fleet.post(TEXT, {"prompt": "a" * (1 << 17), "max_tokens": 1}).raise_for_status()
        return fleet


@contextmanager
def _unharmed(fleet):
    """Afterwards the same processes give the same reply, and hold nothing."""

    def state():
        body = {"input": "Hi", "seed": 1, "max_output_tokens": 16, "store": False}
        return fleet.post(RESPONSES, body).json()["output"][0]["content"], [each["pid"] for each in fleet.workers()]

    fleet.wait_until(lambda: fleet.get("/ready").status_code == 200)  # so that one failure is not taken for many
    before, logged = state(), fleet.log()
    yield fleet, {fleet.process.pid: 0} | {pid: _WORKER_STACKS for pid in before[1] if pid != os.getpid()}
    fleet.wait_until(lambda: not fleet.metric("baton_open_requests") and not fleet.metric("baton_kv_pages_in_use"))
    assert not re.search("Traceback|ERROR|lost worker", news := fleet.log()[len(logged) :]), news
    assert state() == before


@contextmanager
def capped(pid, mebibytes):
    """Past so much more private memory, its allocations fail. What it starts meanwhile inherits the cap."""
    process = psutil.Process(pid)
    before = process.rlimit(RLIMIT_DATA)
    process.rlimit(RLIMIT_DATA, (process.memory_info().data + (mebibytes << 20), before[1]))
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):  # its log says more
            process.rlimit(RLIMIT_DATA, before)
