"""The compose files, as compose itself reads them. No engine is needed: the CPU file runs as local processes."""

import json
import os
import random
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack
from functools import cache

import httpx
import pytest
import redis
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deployment import DOCKER, KEYS, ROOT, baton, lacking, parse_settings, run
from tests.fleet import LAUNCH_SECONDS, REPLY_SECONDS, Command
from tests.services import program

FILES = ["compose.cpu.yaml", "compose.gpu.yaml", "compose.gpu8.yaml"]
REPLICATED = "compose.replicated.yaml"


@cache
def compose_command():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and run(*command, "version").returncode == 0:
            return command
    return lacking("docker compose; conda-forge has it as docker-compose")


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    """Reads a copy of the files, without any settings of the developer's own."""
    folder = tmp_path_factory.mktemp("checkout") / "docker"
    shutil.copytree(DOCKER, folder, ignore=shutil.ignore_patterns("*.env"))
    basics = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    return lambda file, *flags, env=KEYS: run(
        *compose_command(), "-f", folder / file, *flags, "config", "--format", "json", env=basics | env
    )


def services_of(result):
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def mount_secrets(service, folder):
    """The service's environment, with files that stand for those of its secrets."""
    folder.mkdir(parents=True)
    mounted = {each["target"]: folder / each["source"] for each in service["secrets"]}
    for path in mounted.values():
        path.write_text(KEYS[f"BATON_{path.name.upper()}"])
    return {name: str(mounted.get(value, value)) for name, value in service["environment"].items()}


def settings_of(service, folder):
    command, *flags = service["command"]
    return parse_settings(command, flags, mount_secrets(service, folder))


def gpus_of(service):
    devices = service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices", [])
    return [int(id) for each in devices for id in each["device_ids"]]


def seconds(duration):
    return sum(int(number) * {"m": 60, "s": 1}[unit] for number, unit in re.findall(r"(\d+)([ms])", duration))


@pytest.mark.parametrize("file", FILES)
def test_a_file_needs_only_the_two_keys_and_shows_neither(compose, file, tmp_path):
    result = compose(file)
    services = services_of(result)
    assert not any(key in result.stdout for key in KEYS.values())
    for name, service in services.items():
        settings = settings_of(service, tmp_path / name)
        assert settings.fleet.cluster_key == KEYS["BATON_CLUSTER_KEY"]
        assert (
            bool(settings.http.api_key) == ("ports" in service) == (name == "router") == (len(service["secrets"]) == 2)
        )
        assert service["image"] == f"baton:{services['router']['build']['target']}"
        if name == "router":
            assert [each["target"] for each in service["ports"]] == [settings.http.port]
            assert seconds(service["stop_grace_period"]) > settings.http.shutdown_timeout
            assert service["depends_on"].keys() == services.keys() - {"router"}
        else:
            assert service["healthcheck"]["test"] == [
                "CMD",
                "baton",
                "health",
                "--health-dir",
                settings.fleet.health_dir,
            ]


@pytest.mark.parametrize("file", [*FILES, REPLICATED])
@pytest.mark.parametrize("key", KEYS)
def test_a_missing_or_empty_key_is_named(compose, file, key):
    others = {name: value for name, value in KEYS.items() if name != key}
    for env in (others, others | {key: ""}):
        result = compose(file, env=env)
        assert result.returncode and f"{key} is missing a value: set it to" in result.stderr


@pytest.mark.parametrize("file", [*FILES, REPLICATED])
def test_the_profile_adds_monitoring_that_only_this_host_can_see(compose, file):
    plain, monitored = services_of(compose(file)), services_of(compose(file, "--profile", "monitoring"))
    added = {name: service for name, service in monitored.items() if name not in plain}
    assert added.keys() == {"prometheus", "grafana"}
    assert [port["host_ip"] for each in added.values() for port in each.get("ports", [])] == ["127.0.0.1"]
    binds = [volume["source"] for each in added.values() for volume in each["volumes"] if volume["type"] == "bind"]
    assert len(binds) == 4 and all(map(os.path.isfile, binds))
    (job,) = yaml.safe_load((DOCKER / "monitoring/prometheus.yaml").read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"router:{plain['router']['ports'][0]['target']}"]}]


@pytest.mark.parametrize(
    ("file", "adds_one", "gpus"), [(FILES[1], False, 2), (FILES[1], True, 3), (FILES[2], False, 8)]
)
def test_every_rank_has_a_gpu_of_its_own(compose, file, adds_one, gpus, tmp_path):
    (documented,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    (tmp_path / "more.yaml").write_text(documented)
    services = services_of(compose(file, *(["-f", tmp_path / "more.yaml"] if adds_one else [])))
    assert sorted(gpu for each in services.values() for gpu in gpus_of(each)) == list(range(gpus))
    for name in services.keys() - {"router"}:
        settings = settings_of(services[name], tmp_path / name)
        assert (settings.compute.device, settings.compute.base_gpu_id, settings.parallel.ranks) == (
            "cuda",
            0,
            len(gpus_of(services[name])),
        )
        assert name in services["router"]["depends_on"]


class Container(Command):
    """A service as a local process. Only its paths, its ports and the router's name are changed."""

    def __init__(self, service, folder, addresses):
        local = {**addresses, "/tmp/health": folder / "health"}

        def localized(text):
            return re.sub("|".join(map(re.escape, local)), lambda found: str(local[found[0]]), text)

        environment = {name: localized(value) for name, value in service["environment"].items()}
        kind, name, *self._check = map(localized, service["healthcheck"]["test"])
        assert (kind, name) == ("CMD", "baton")
        env = mount_secrets(service | {"environment": environment}, folder)
        super().__init__(*map(localized, service["command"]), env=env)

    def is_healthy(self):
        assert self.process.poll() is None, self.log()
        return baton(*self._check).returncode == 0


@pytest.fixture(scope="module")
def client(compose, tiny, tmp_path_factory):
    """For the CPU file, with `--scale decode=2`."""
    services = services_of(compose(FILES[0], env=KEYS | {"BATON_MODEL_PATH": str(tiny)}))
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        http, workers = one.getsockname()[1], two.getsockname()[1]
    addresses = {"30000": http, "30001": workers, "0.0.0.0": "127.0.0.1", "//router": "//127.0.0.1"}
    with ExitStack() as cleanup:
        containers = [
            cleanup.enter_context(Container(services[name], tmp_path_factory.mktemp(name) / "root", addresses))
            for name in ("prefill", "decode", "decode", "router")
        ]
        for each in reversed(containers):
            each.wait_until(each.is_healthy, LAUNCH_SECONDS)
        key = {"Authorization": f"Bearer {KEYS['BATON_API_KEY']}"}
        client = httpx.Client(base_url=f"http://127.0.0.1:{http}", headers=key, timeout=REPLY_SECONDS, trust_env=False)
        cleanup.enter_context(client)
        each.wait_until(lambda: [it["state"] for it in client.get("/server_info").json()["workers"]] == ["ready"] * 3)
        yield client
    assert [each.process.returncode for each in containers] == [0] * 4  # after SIGTERM, the router's first


CHAT = {"messages": [{"role": "user", "content": "Long enough for a prefill worker. " * 5}], "max_tokens": 8, "seed": 1}


def samples(client):
    return [each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples]


def test_the_cpu_file_chats_through_its_prefill_worker(client):
    assert client.post("/v1/chat/completions", json=CHAT, headers={"Authorization": "Bearer no"}).status_code == 401
    reply = client.post("/v1/chat/completions", json=CHAT | {"ignore_eos": True}).json()
    assert reply["usage"]["completion_tokens"] == 8 and reply["choices"][0]["message"]["content"]
    assert any(each.value for each in samples(client) if each.name == "baton_remote_prefill_tokens_total")


def test_every_metric_and_label_on_the_dashboard_exists(client):
    assert client.post("/v1/chat/completions", json=CHAT).is_success
    labels = {each.name: each.labels.keys() for each in samples(client)}
    (source,) = yaml.safe_load((DOCKER / "monitoring/datasources.yaml").read_text())["datasources"]
    panels = json.loads((DOCKER / "monitoring/dashboard.json").read_text())["panels"]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}
    for target in (each for panel in panels for each in panel["targets"]):
        names = re.findall(r"baton_\w+", target["expr"])
        used = " ".join(re.findall(r"by \((.+?)\)", target["expr"])).replace(",", "").split()
        used += re.findall(r"{{(\w+)}}", target["legendFormat"])
        assert names and all(name in labels and set(used) <= labels[name] for name in names), target


def test_the_dashboard_counts_a_worker_once_however_many_routers_report_it():
    routers_own = re.compile(r"baton_(generated_tokens|open_requests|http_responses|failovers|\w+_bucket)")
    for panel in json.loads((DOCKER / "monitoring/dashboard.json").read_text())["panels"]:
        for query in (each["expr"] for each in panel["targets"]):
            assert ("sum" in query and "max" not in query) if routers_own.search(query) else "max" in query, query


def test_only_routers_are_published_or_reach_etcd_and_only_workers_reach_the_store(compose, tmp_path):
    result = compose(REPLICATED)
    services, networks = services_of(result), json.loads(result.stdout)["networks"]
    assert not any(key in result.stdout for key in KEYS.values())
    published = {name: [it["published"] for it in each["ports"]] for name, each in services.items() if "ports" in each}
    assert published == {"router": ["30000"], "router-2": ["30010"]}
    assert all(settings_of(services[name], tmp_path / name).http.api_key for name in published)
    members = {net: {name for name, each in services.items() if net in each["networks"]} for net in networks}
    assert members == {
        "default": {"router", "router-2", "prefill", "decode"},
        "state": {"router", "router-2", "etcd-1", "etcd-2", "etcd-3"},
        "pages": {"prefill", "decode", "valkey"},
    }
    assert networks["state"]["internal"] and networks["pages"]["internal"]


def start_server(service, folder, addresses, cleanup):
    """etcd or Valkey, as `Container` starts Baton."""

    def localized(text):
        return re.sub("|".join(map(re.escape, addresses)), lambda found: addresses[found[0]], text)

    name, *flags = map(localized, service["command"])
    env = {name: localized(value) for name, value in service.get("environment", {}).items()}
    process = cleanup.enter_context(subprocess.Popen([program(name), *flags], env=env, cwd=folder))
    cleanup.callback(process.kill)
    return process


@pytest.mark.slow
def test_the_replicated_file_shares_its_state_fills_its_store_and_outlives_a_router(compose, tiny, tmp_path_factory):
    """Each service has a loopback address of its own, and so keeps its ports."""
    services = services_of(compose(REPLICATED, env=KEYS | {"BATON_MODEL_PATH": str(tiny)}))
    network = f"127.{random.randint(1, 254)}.{random.randint(1, 254)}"
    hosts = {name: f"{network}.{number}" for number, name in enumerate(services, 1)}
    key, started = {"Authorization": f"Bearer {KEYS['BATON_API_KEY']}"}, {}
    with ExitStack() as cleanup:
        for name in ("etcd-1", "etcd-2", "etcd-3", "valkey", "prefill", "decode", "router", "router-2"):
            service, folder = services[name], tmp_path_factory.mktemp(name)
            addresses = {f"{other}:": f"{host}:" for other, host in hosts.items()} | {"/data": str(folder)}
            addresses |= dict.fromkeys(("0.0.0.0", "127.0.0.1"), hosts[name])
            if service["image"] != "baton:cpu":
                started[name] = start_server(service, folder, addresses, cleanup)
                continue
            service["environment"]["BATON_KV_HOST"] = hosts[name]
            started[name] = cleanup.enter_context(Container(service, folder / "root", addresses))
        client = cleanup.enter_context(httpx.Client(headers=key, timeout=REPLY_SECONDS, trust_env=False))
        first, second = (f"http://{hosts[name]}:30000" for name in ("router", "router-2"))
        for url, router in ((first, started["router"]), (second, started["router-2"])):
            router.wait_until(router.is_healthy, LAUNCH_SECONDS)
            router.wait_until(
                lambda url=url: (
                    [it["state"] for it in client.get(f"{url}/server_info").json()["workers"]] == ["ready"] * 2
                ),
                LAUNCH_SECONDS,
            )
        reply = client.post(f"{first}/v1/chat/completions", json=CHAT).json()["choices"]
        router.wait_until(cleanup.enter_context(redis.Redis(hosts["valkey"])).dbsize)
        assert client.post(f"{first}/pause_generation", json={}).is_success
        started["router"].process.kill()
        started["etcd-1"].kill()
        router.wait_until(lambda: client.get(f"{second}/ready").status_code == 503)
        router.wait_until(lambda: client.post(f"{second}/continue_generation", json={}).is_success, 60)
        assert client.post(f"{second}/v1/chat/completions", json=CHAT).json()["choices"] == reply
