"""The manifests fit Kubernetes's schemas, Baton's settings, and each other."""

import pytest
import yaml
from kubernetes_validate import ValidationError, validate

from tests.deployment import DOCKER, KEYS, parse_settings

FOLDER = DOCKER / "kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
OBJECTS = [each for file in KUSTOMIZATION["resources"] for each in yaml.safe_load_all((FOLDER / file).read_text())]
PODS = {each["metadata"]["name"]: each["spec"]["template"] for each in OBJECTS if each["kind"] == "Deployment"}


def settings_of(pod, folder):
    """What the pod's command makes of its arguments, its environment and its secret."""
    (container,), (shared,) = pod["spec"]["containers"], KUSTOMIZATION["configMapGenerator"]
    assert container["envFrom"] == [{"configMapRef": {"name": shared["name"]}}]
    env = dict(each.split("=") for each in shared["literals"]) | {it["name"]: it["value"] for it in container["env"]}
    volumes = {each["name"]: each for each in pod["spec"]["volumes"]}
    mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
    assert mounts.keys() == volumes.keys()
    for name in [each["path"] for each in volumes["keys"]["secret"].get("items", [])] or ["api_key", "cluster_key"]:
        (folder / name).write_text(KEYS[f"BATON_{name.upper()}"])
    env = {name: value.replace(mounts["keys"], str(folder)) for name, value in env.items()}
    return parse_settings(container["args"][0], container["args"][1:], env)


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_fits_its_schema(version):
    assert {path.name for path in FOLDER.iterdir()} == {"kustomization.yaml", *KUSTOMIZATION["resources"]}
    assert {validate(each, version, strict=True) for each in OBJECTS} == {version}
    with pytest.raises(ValidationError):
        validate(OBJECTS[0] | {"spec": OBJECTS[0]["spec"] | {"replica": 1}}, version, strict=True)


def test_every_selector_finds_one_kind_of_pod():
    for each in (each for each in OBJECTS if each["kind"] != "PersistentVolumeClaim"):
        selector = each["spec"]["selector"].get("matchLabels", each["spec"]["selector"])
        assert sum(selector.items() <= pod["metadata"]["labels"].items() for pod in PODS.values()) == 1


def test_the_routers_state_and_weights_outlive_its_pod():
    pod = PODS["baton-router"]["spec"]
    (claim,) = (each["metadata"]["name"] for each in OBJECTS if each["kind"] == "PersistentVolumeClaim")
    (volume,) = (each["name"] for each in pod["volumes"] if each.get("persistentVolumeClaim") == {"claimName": claim})
    (mount,) = (each["mountPath"] for each in pod["containers"][0]["volumeMounts"] if each["name"] == volume)
    image = (DOCKER / "Dockerfile").read_text().split()
    assert {f"BATON_WEIGHTS_DIR={mount}", f"BATON_STATE_STORE=file://{mount}/state"} <= set(image)


def test_the_router_has_time_to_finish_its_streams(tmp_path):
    pod = PODS["baton-router"]
    settings, (container,) = settings_of(pod, tmp_path), pod["spec"]["containers"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["spec"]["terminationGracePeriodSeconds"] > pause + settings.http.shutdown_timeout
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert (settings.http.port, settings.fleet.worker_endpoint) == (ports["http"], f"tcp://0.0.0.0:{ports['workers']}")
    assert settings.http.api_key and pod["spec"]["enableServiceLinks"] is False


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_dials_the_router_and_is_probed_where_it_reports(role, tmp_path):
    pod = PODS[f"baton-{role}"]
    settings, (container,) = settings_of(pod, tmp_path), pod["spec"]["containers"]
    assert (settings.fleet.disaggregation_mode, settings.parallel.ranks) == (
        role,
        container["resources"]["limits"]["nvidia.com/gpu"],
    )
    assert [settings.fleet.router] == [
        f"tcp://{each['metadata']['name']}:{port['port']}"
        for each in OBJECTS
        for port in each["spec"].get("ports", [])
        if port["targetPort"] == "workers"
    ]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["exec"]["command"] == ["baton", "health", "--health-dir", settings.fleet.health_dir]
    assert pod["spec"]["enableServiceLinks"] is False
