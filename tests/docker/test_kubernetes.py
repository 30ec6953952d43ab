"""The manifests fit Kubernetes's schemas, Baton's settings, and each other."""

import pytest
import yaml
from kubernetes_validate import ValidationError, validate

from disagg.etcd import Address
from tests.deployment import DOCKER, KEYS, parse_settings

FOLDER = DOCKER / "kubernetes"


def files_of(folder):
    """Its kustomization first."""
    files = [folder / "kustomization.yaml"]
    for path in (folder.joinpath(each).resolve() for each in yaml.safe_load(files[0].read_text())["resources"]):
        files += files_of(path) if path.is_dir() else [path]
    return files


class SetUp:
    def __init__(self, folder):
        self.files = files_of(folder)
        self.kustomization, *documents = (each for path in self.files for each in yaml.safe_load_all(path.read_text()))
        self.objects = [each for each in documents if each["kind"] != "Kustomization"]
        self.pods = {
            name: spec["template"] for kind in ("Deployment", "StatefulSet") for name, spec in self.of(kind).items()
        }

    def of(self, kind):
        return {each["metadata"]["name"]: each["spec"] for each in self.objects if each["kind"] == kind}

    def selected(self, selector):
        labels = selector.get("matchLabels", selector).items()
        return [name for name, pod in self.pods.items() if labels <= pod["metadata"]["labels"].items()]


SIMPLE, REPLICATED = SetUp(FOLDER), SetUp(FOLDER / "replicated")
both = pytest.mark.parametrize("setup", [SIMPLE, REPLICATED], ids=["simple", "replicated"])


def settings_of(setup, name, folder):
    """What the pod's command makes of its arguments, its environment and its secret."""
    pod = setup.pods[name]
    (container,), (shared,) = pod["spec"]["containers"], setup.kustomization["configMapGenerator"]
    assert container["envFrom"] == [{"configMapRef": {"name": shared["name"]}}]
    env = dict(each.split("=") for each in shared["literals"]) | {it["name"]: it["value"] for it in container["env"]}
    claims = setup.of("StatefulSet").get(name, {}).get("volumeClaimTemplates", [])
    volumes = {each["name"]: each for each in pod["spec"]["volumes"]} | {it["metadata"]["name"]: it for it in claims}
    mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
    assert mounts.keys() == volumes.keys()
    for name in [each["path"] for each in volumes["keys"]["secret"].get("items", [])] or ["api_key", "cluster_key"]:
        (folder / name).write_text(KEYS[f"BATON_{name.upper()}"])
    env = {name: value.replace(mounts["keys"], str(folder)) for name, value in env.items()}
    return parse_settings(container["args"][0], container["args"][1:], env)


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_fits_its_schema(version):
    assert set(FOLDER.rglob("*.*")) == {*SIMPLE.files, *REPLICATED.files}
    objects = SIMPLE.objects + [each for each in REPLICATED.objects if each not in SIMPLE.objects]
    assert {validate(each, version, strict=True) for each in objects} == {version}
    with pytest.raises(ValidationError):
        validate(objects[0] | {"spec": objects[0]["spec"] | {"replica": 1}}, version, strict=True)


@both
def test_every_selector_finds_one_kind_of_pod(setup):
    for spec in (each["spec"] for each in setup.objects if each["kind"] != "PersistentVolumeClaim"):
        (name,) = setup.selected(spec.get("selector") or spec["podSelector"])
        ports = {each["name"]: each["containerPort"] for each in setup.pods[name]["spec"]["containers"][0]["ports"]}
        assert all(ports[each["targetPort"]] == each["port"] for each in spec.get("ports", []))


def test_the_routers_state_and_weights_outlive_its_pod():
    pod = SIMPLE.pods["baton-router"]["spec"]
    (claim,) = SIMPLE.of("PersistentVolumeClaim")
    (volume,) = (each["name"] for each in pod["volumes"] if each.get("persistentVolumeClaim") == {"claimName": claim})
    (mount,) = (each["mountPath"] for each in pod["containers"][0]["volumeMounts"] if each["name"] == volume)
    image = (DOCKER / "Dockerfile").read_text().split()
    assert {f"BATON_WEIGHTS_DIR={mount}", f"BATON_STATE_STORE=file://{mount}/state"} <= set(image)


@both
def test_the_router_has_time_to_finish_its_streams(setup, tmp_path):
    pod = setup.pods["baton-router"]
    settings, (container,) = settings_of(setup, "baton-router", tmp_path), pod["spec"]["containers"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["spec"]["terminationGracePeriodSeconds"] > pause + settings.http.shutdown_timeout
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert (settings.http.port, settings.fleet.worker_endpoint) == (ports["http"], f"tcp://0.0.0.0:{ports['workers']}")
    assert settings.http.api_key and pod["spec"]["enableServiceLinks"] is False


@both
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_dials_the_router_and_is_probed_where_it_reports(setup, role, tmp_path):
    pod = setup.pods[f"baton-{role}"]
    settings, (container,) = settings_of(setup, f"baton-{role}", tmp_path), pod["spec"]["containers"]
    assert (settings.fleet.disaggregation_mode, settings.parallel.ranks) == (
        role,
        container["resources"]["limits"]["nvidia.com/gpu"],
    )
    assert [settings.fleet.router] == [
        f"tcp://{each['metadata']['name']}:{port['port']}"
        for each in setup.objects
        for port in each["spec"].get("ports", [])
        if port["targetPort"] == "workers"
    ]
    assert [each["containerPort"] for each in container["ports"]] == [settings.fleet.kv_port]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["exec"]["command"] == ["baton", "health", "--health-dir", settings.fleet.health_dir]
    assert pod["spec"]["enableServiceLinks"] is False


def test_workers_find_both_routers_and_those_find_every_etcd_member(tmp_path):
    services, sets = REPLICATED.of("Service"), REPLICATED.of("StatefulSet")
    assert {name: each["replicas"] for name, each in sets.items()} == {"baton-router": 2, "baton-etcd": 3}
    for name, each in sets.items():
        service = services[each["serviceName"]]
        assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
        assert REPLICATED.selected(service["selector"]) == [name] and each["podManagementPolicy"] == "Parallel"
    members = [f"baton-etcd-{index}" for index in range(3)]
    flags = dict(each.split("=", 1) for each in REPLICATED.pods["baton-etcd"]["spec"]["containers"][0]["command"][1:])

    def urls(flag):
        return [flags[flag].replace("$(POD)", member) for member in members]

    assert urls("--advertise-client-urls") == [f"http://{member}.baton-etcd:2379" for member in members]
    peers = zip(urls("--name"), urls("--initial-advertise-peer-urls"), strict=True)
    assert flags["--initial-cluster"] == ",".join(map("=".join, peers))
    address = Address.parse(settings_of(REPLICATED, "baton-router", tmp_path).state.state_store)
    assert list(address.members) == urls("--advertise-client-urls")


def test_the_store_has_room_for_what_the_workers_put_there(tmp_path):
    cache = settings_of(REPLICATED, "baton-decode", tmp_path).cache
    (port,) = REPLICATED.of("Service")["baton-valkey"]["ports"]
    (container,) = REPLICATED.pods["baton-valkey"]["spec"]["containers"]
    limit = container["command"][container["command"].index("--maxmemory") + 1].removesuffix("gb")
    assert cache.kv_store == f"redis://baton-valkey:{port['port']}"
    memory = container["resources"]["requests"]["memory"].removesuffix("Gi")
    assert 1.3 * cache.kv_store_size <= int(limit) < int(memory)


def test_only_routers_reach_etcd_and_only_workers_the_store():
    allowed = {
        name: {
            pod for rule in policy["ingress"] for it in rule["from"] for pod in REPLICATED.selected(it["podSelector"])
        }
        for policy in REPLICATED.of("NetworkPolicy").values()
        for name in REPLICATED.selected(policy["podSelector"])
    }
    assert allowed == {"baton-etcd": {"baton-router", "baton-etcd"}, "baton-valkey": {"baton-prefill", "baton-decode"}}
