"""What one rank sends to the others of its group: adapters, and across hosts the tensors of an update."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from safetensors.torch import load_file, save_file

from engine.assemble import assemble
from engine.parallel.rendezvous import Rendezvous
from engine.settings import Settings
from engine.weights.checkpoint import list_file
from engine.weights.drafter_tensors import STAGED
from tests.engine.parallel.support import ranks
from tests.heads import drafter_settings


def test_a_long_broadcast_counts_as_progress_and_a_short_one_does_not(monkeypatch):
    counts, reports, data = [], [], random.Random(0).randbytes(1050)
    monkeypatch.setattr("engine.parallel.group._PIECE_BYTES", 100)
    monkeypatch.setattr(Rendezvous, "watch_progress", lambda self, own: counts.append(own))
    with ranks(2, on_wait=reports.append) as members, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda member: member[0].connect(member[1], lambda: 0, {}), members))
        for size, progress in ((0, 0), (100, 0), (1050, 10)):
            sent = b"", memoryview(data)[:size]
            got = pool.map(lambda member, own: member[0].broadcast(own, root=1), members, sent)
            assert list(got) == [data[:size]] * 2
            assert [count() for count in counts] == [progress] * 2
    assert len(reports) >= 2 * 10


def test_all_ranks_read_an_update_in_one_order_with_its_drafter(target, tmp_path):
    """Across hosts, a follower takes whichever tensor the leader reads next."""
    settings = Settings.of(model_path=str(target), device="cpu", tp_size=2, max_total_tokens=256, threads=1)
    settings = settings.replace(**drafter_settings("multi-layer", tmp_path / "head"))
    head = load_file(tmp_path / "head/model.safetensors")
    head = {STAGED + name: each for name, each in head.items() if name != "t2d"}
    save_file(load_file(target / "model.safetensors") | head, path := tmp_path / "update")

    def order_of(member):
        order = []

        def noted(name, read):
            order.append(name)
            return read()

        with closing(assemble(settings, group=member[0])) as engine:
            tensors = [(name, shape, partial(noted, name, read)) for name, shape, read in list_file(path)]
            engine.weights.load(tensors, "", False, lambda: None)
        return order

    with ranks(2, spans_hosts=True) as members, ThreadPoolExecutor(2) as pool:
        leader, follower = pool.map(order_of, members)
    assert leader == follower and set(leader) >= head.keys()
