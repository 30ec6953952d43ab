"""Which callers reach which routes, with the real application and a route that nobody has classified."""

import re
from collections import Counter
from types import SimpleNamespace
from unittest.mock import AsyncMock

import httpx
import pytest

from engine.errors import LaunchError
from engine.settings import Settings
from server.app import create_app
from server.http import gate
from server.http.access import Access
from server.http.route import Role, routes_for
from server.service import Service

OPEN, CLIENT, NEW, MISSING, BROKEN = "/health", "/v1/loads", "/added_later", "/no_such_route", "/broken"
ANYWHERE = {"host": "0.0.0.0"}  # only a setting here: nothing listens
pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def client_of(open_requests=0, fleet=None, **settings):
    router, metrics = (
        SimpleNamespace(fleet=SimpleNamespace(open_requests=open_requests, weight_version="0", **fleet or {})),
        SimpleNamespace(responses=Counter()),
    )
    app = create_app(
        service := Service(Settings.of(**settings), None, router, metrics, AsyncMock(), None, launched=True)
    )
    app.add_api_route(BROKEN, lambda: 1 / 0)
    app.add_api_route(NEW, lambda: None)
    transport = httpx.ASGITransport(gate.Gate(app, service), raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:30000")


@pytest.mark.parametrize(
    ("settings", "key", "statuses"),
    [
        ({}, None, [200, 200, 200, 404]),
        ({"host": "::1"}, "unasked", [200, 200, 200, 404]),
        (ANYWHERE, None, [200, 200, 403, 404]),
        (ANYWHERE | {"allow_unauthenticated_admin": True}, None, [200, 200, 200, 404]),
        ({"api_key": "user"}, None, [200, 401, 401, 401]),
        ({"api_key": "user"}, "use", [200, 401, 401, 401]),
        (ANYWHERE | {"api_key": "user"}, "user", [200, 200, 200, 404]),
        ({"api_key": "user", "admin_api_key": "admin"}, "user", [200, 200, 403, 404]),
        ({"api_key": "user", "admin_api_key": "admin"}, "admin", [200, 200, 200, 404]),
        ({"admin_api_key": "admin"}, None, [200, 200, 401, 404]),
        ({"admin_api_key": "admin"}, "", [200, 200, 401, 404]),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "shown",
    [
        {"Authorization": "bearer {}"},
        {"x-api-key": "{}"},
        {"Authorization": "Bearer another's", "x-api-key": "{}"},
        {"Authorization": "Bearer {}", "x-api-key": "another's"},
    ],
    ids=str,
)
async def test_keys_and_addresses(settings, key, statuses, shown):
    client, headers = client_of(**settings), {} if key is None else {name: shown[name].format(key) for name in shown}
    assert [(await client.get(path, headers=headers)).status_code for path in (OPEN, CLIENT, NEW, MISSING)] == statuses


@pytest.mark.parametrize(
    ("headers", "on_trusted_network"),
    [
        ({"Origin": "http://page.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),  # an image whose source is the route
        ({"Referer": "http://page.invalid/"}, 403),
        ({"User-Agent": "Mozilla/5.0", "Accept-Language": "en"}, 403),  # the same, over plain HTTP with no referrer
        ({"Host": "rebound.invalid:30000"}, 403),
        ({"Host": "127.0.0.1.invalid"}, 403),
        ({"Host": "baton:30000"}, 200),
        ({"X-Forwarded-For": "192.0.2.1"}, 200),
        ({"X-Forwarded-Proto": "https"}, 200),
        ({"Via": "1.1 proxy"}, 200),
    ],
    ids=str,
)
async def test_no_web_page_or_proxy_reaches_a_keyless_admin_route(headers, on_trusted_network):
    assert (await client_of().get(NEW, headers=headers)).status_code == 403
    trusting, keyed = client_of(allow_unauthenticated_admin=True), client_of(admin_api_key="admin")
    assert (await trusting.get(NEW, headers=headers)).status_code == on_trusted_network
    assert (await keyed.get(NEW, headers=headers | {"Authorization": "Bearer admin"})).status_code == 200


PAGE = "https://page.invalid"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": PAGE}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Origin": "http://127.0.0.1:8000", "Sec-Fetch-Site": "same-site"}, "origin_not_allowed"),
        ({"Host": "rebound.invalid:30000"}, "host_not_allowed"),
        ({"Host": "rebound.invalid", "Origin": "http://rebound.invalid"}, "host_not_allowed"),
        ({"Host": "rebound.invalid", "X-Forwarded-For": "192.0.2.1"}, "host_not_allowed"),  # a page can send that too
        ({"Host": "localhost.invalid"}, "host_not_allowed"),
        ({"Host": "127.0.0.1.invalid."}, "host_not_allowed"),
        ({"Host": "invalid."}, "host_not_allowed"),
    ],
    ids=str,
)
async def test_another_sites_page_needs_a_key_for_a_client_route(headers, code):
    for settings in ({}, ANYWHERE, {"admin_api_key": "admin"}, {"allow_unauthenticated_admin": True}):
        client = client_of(**settings)
        for response in (await client.get(CLIENT, headers=headers), await client.post("/generate", headers=headers)):
            assert (response.status_code, response.json()["error"]["code"]) == (403, code)
        assert (await client.get(OPEN, headers=headers)).status_code == 200  # probes and Prometheus use any name
    response = await client_of(api_key="user").get(CLIENT, headers=headers | {"Authorization": "Bearer user"})
    assert response.status_code == 200 and "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    "headers",
    [
        *({"Host": host} for host in ("router:30000", "baton.ml.svc", "baton.ml.svc.cluster.local.:30000")),
        *({"Host": host} for host in ("192.0.2.1:30000", "[::ffff:192.0.2.1]:1", "host.docker.internal", "localhost.")),
        {"Origin": "http://127.0.0.1:30000"},
        {"Origin": PAGE, "Sec-Fetch-Site": "same-origin", "X-Forwarded-For": "192.0.2.1"},  # one proxy serves both
    ],
    ids=str,
)
async def test_services_addresses_and_the_servers_own_pages_need_no_flag(headers):
    assert (await client_of().get(CLIENT, headers=headers)).status_code == 200


@pytest.mark.parametrize(
    ("allowed", "statuses"),
    [
        ("LLM.site.invalid", [200, 403, 403]),
        ("https://llm.site.invalid:8443/", [200, 403, 403]),
        ("*.site.invalid", [200, 200, 403]),
        ("*", [200, 200, 200]),
    ],
)
async def test_allowed_hosts_open_client_routes_only(allowed, statuses):
    client, hosts = client_of(allowed_hosts=[allowed]), ("llm.site.invalid:80", "a.site.invalid", "asite.invalid")
    assert [(await client.get(CLIENT, headers={"Host": host})).status_code for host in hosts] == statuses
    assert (await client.get(NEW, headers={"Host": hosts[0]})).status_code == 403


@pytest.mark.parametrize(("allowed", "echoed"), [(PAGE, PAGE), ("HTTPS://Page.invalid:443/", PAGE), ("*", "*")])
@pytest.mark.parametrize("key", [None, "user"])
async def test_an_allowed_page_passes_its_preflight_and_reads_every_answer(allowed, echoed, key):
    client, origin = client_of(allowed_origins=[allowed], api_key=key), {"Origin": PAGE}
    preflight = await client.options("/v1/chat/completions", headers=origin | PREFLIGHT)
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, echoed)
    assert preflight.headers["access-control-allow-headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    assert "POST" in preflight.headers["access-control-allow-methods"]
    for path, status in ((CLIENT, 200), (NEW, 403), (MISSING, 404)):
        response = await client.get(path, headers=origin)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (
            401 if key else status,
            echoed,
        )
        assert "X-Request-Id" in response.headers["access-control-expose-headers"]


@pytest.mark.parametrize("allowed", [None, ["http://page.invalid", f"{PAGE}:8443"]])
async def test_any_other_page_fails_its_preflight(allowed):
    client, origin = client_of(allowed_origins=allowed), {"Origin": PAGE}
    for response in (
        await client.options(CLIENT, headers=origin | PREFLIGHT),
        await client.get(CLIENT, headers=origin),
    ):
        assert response.is_client_error and "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("origins", "page.invalid"),
        ("origins", f"{PAGE}/chat"),
        ("origins", "https://*.invalid"),
        ("hosts", "a*.invalid"),
    ],
)
def test_a_value_that_could_never_match_stops_the_launch(name, value):
    with pytest.raises(LaunchError, match=f"^--allowed-{name} takes"):
        client_of(**{f"allowed_{name}": [value]})


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "[::1]", "[::1]:30000"])
async def test_every_name_for_loopback_will_do(host):
    assert (await client_of().get(NEW, headers={"Host": host})).status_code == 200


@pytest.mark.parametrize("path", ["/added%5Flater", "/added_later/", "/v1/models/%2E%2E/%2E%2E/added_later/x"])
async def test_another_spelling_of_a_path_opens_nothing(path):
    client = client_of(admin_api_key="admin")
    assert (await client.post(path, follow_redirects=True)).status_code in (401, 405)


@pytest.mark.parametrize(
    ("path", "nearest"),
    [
        ("/chat/completions", "/v1/chat/completions"),
        ("/v1/v1/chat/completions", "/v1/chat/completions"),
        ("/v1/completion", "/v1/completions"),
        ("/v1/model", "/v1/models"),
        ("/", "/v1/models"),
        ("/v1/responses/resp_1d4aafba0e8d4580b35b9cd62f11eed2/input_items", "/v1/responses/{id}"),
        ("/generat" + "e" * 9000, "/generate"),
    ],
    ids=lambda each: each[:30],
)
async def test_an_unknown_route_is_told_the_nearest(path, nearest):
    response = await client_of().post(path)
    assert (response.status_code, response.json()["error"]["code"]) == (404, "unknown_url")
    assert f"the nearest is {nearest}," in response.json()["error"]["message"] and len(response.content) < 300


async def test_a_wrong_method_is_told_the_right_ones():
    response = await client_of().post("/v1/responses/input_tokens")
    assert (response.status_code, response.headers["allow"]) == (405, "DELETE, GET")
    assert response.json()["error"]["message"] == "the route /v1/responses/{id} takes DELETE, GET, not POST"


@pytest.mark.parametrize(
    ("settings", "path", "sent", "status", "kind"),
    [
        ({"api_key": "user"}, "/v1/messages", {}, 401, "authentication_error"),
        ({"api_key": "user"}, "/v1/messages/count_tokens", {}, 401, "authentication_error"),
        ({}, "/v1/messages", {"Origin": PAGE}, 403, "permission_error"),
        ({}, "/v1/messages", {"Content-Length": str(1 << 30)}, 413, "request_too_large"),
        ({"max_queued_requests": 1}, "/v1/messages", {}, 429, "rate_limit_error"),
        ({}, "/v1/messages?beta=true", {}, 400, "invalid_request_error"),
        ({}, "/v1/v1/messages", {}, 404, "not_found_error"),  # from a base URL that ends in /v1
        ({}, "/v1/messages/batches", {}, 404, "not_found_error"),
    ],
    ids=str,
)
async def test_anthropics_routes_refuse_in_its_envelope(settings, path, sent, status, kind):
    response = await client_of(open_requests=1, **settings).post(path, headers=sent)
    error = response.json()
    assert error["error"].pop("message")
    assert (response.status_code, error) == (status, {"type": "error", "error": {"type": kind}})


async def test_a_request_id_is_returned_if_it_is_safe_to_log():
    client = client_of(api_key="user")
    for id, is_kept in (("trace-1.a:b", True), ("two words", False), ("x" * 129, False), ("", False)):
        response = await client.get(CLIENT, headers={"X-Request-Id": id})
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
        assert response.headers["x-request-id"] and (response.headers["x-request-id"] == id) == is_kept


async def test_a_bug_is_a_500_that_leads_to_the_log(caplog):
    response = await client_of().get(BROKEN)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert f"request {response.headers['x-request-id']} failed" in caplog.text


async def test_open_bodies_share_one_budget_and_give_it_back(monkeypatch):
    monkeypatch.setattr(gate, "MAX_OPEN_BODY_BYTES", 100)
    client, on_wait = client_of(), []

    async def slow_body():
        yield b"x" * 60
        on_wait.append((await client.post("/tokenize", content=b"x" * 60)).status_code)

    assert (await client.post("/tokenize", content=slow_body())).status_code == 400  # it is not JSON
    assert on_wait == [429]
    assert (await client.post("/tokenize", content=b"x" * 100)).status_code == 400


async def test_an_uploads_header_takes_room_among_the_open_bodies(monkeypatch):
    monkeypatch.setattr(gate, "MAX_OPEN_BODY_BYTES", 100)
    client, on_wait = client_of(), []

    async def long_header():
        yield (1000).to_bytes(8, "little") + b"{"
        yield b" " * 60
        on_wait.append((await client.post("/tokenize", content=b"x" * 60)).status_code)
        yield b" " * 60

    refused = await client.post("/update_weights_from_tensor", content=long_header())
    assert (on_wait, refused.status_code, refused.headers["retry-after"]) == ([429], 429, "1")


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (
            {"released": ("kv_cache", "weights")},
            r"^memory is released \(kv_cache and weights\) until /resume_memory\w+$",
        ),
        ({"paused": True, "has_workers": False}, "^generation is paused .*; no worker is ready$"),
        ({"is_admitting": False}, "shutting down$"),
        ({"awaited_adapters": {"secret"}}, "^the adapters of --lora-paths are still loading$"),
    ],
)
async def test_a_server_that_is_not_ready_says_why(state, words):
    serving = {"is_admitting": True, "has_workers": True, "paused": False, "released": (), "awaited_adapters": ()}
    refused = await client_of(fleet=serving | state | {"ready": False}).get("/ready")
    assert refused.status_code == 503 and re.search(words, refused.json()["error"]["message"])


def test_a_path_cannot_have_two_roles():
    routers = [routes_for(role) for role in (Role.CLIENT, Role.ADMIN)]
    routers[0].get(NEW)(lambda: None)
    routers[1].post(NEW)(lambda: None)
    with pytest.raises(ValueError, match=NEW):
        Access(Settings().http, None, [each.routes[0] for each in routers])
