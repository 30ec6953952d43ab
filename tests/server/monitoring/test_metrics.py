from unittest.mock import MagicMock

from disagg import wire
from disagg.routing.record import Record
from engine.request import Request, SamplingParams
from server.monitoring.metrics import Latencies, Metrics


def test_adapters_are_counted_and_never_named():
    requests = [Request("", [], 0, SamplingParams(adapter=id)) for id in ("", "secret 1", "secret 1", "secret gone")]
    fleet = MagicMock(records={at: Record("", each, (), print) for at, each in enumerate(requests)})
    fleet.control.state = wire.State(0, adapters={f"secret name {at}": f"secret {at}" for at in range(4)})
    page = Metrics(fleet, Latencies()).page().decode()
    assert {"baton_adapters_loaded 4.0", "baton_adapters_in_use 2.0", "baton_adapter_requests 3.0"} <= {
        *page.splitlines()
    }
    assert "secret" not in page
