import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from baton.cli import main, module_of, serve, worker
from baton.launch import supervisor
from baton.launch.network import checked_endpoint
from baton.plan.scenario import Scenario
from engine.errors import LaunchError
from engine.settings import FleetSettings, Settings
from tests.fleet import Command

ROOT = Path(__file__).parents[3]
KEY = "s3cret-0123456789abcdef"
DOUBLING = "[&a0 [], " + ", ".join(f"&a{at + 1} [*a{at}, *a{at}]" for at in range(21)) + "]"


def parse(*flags: object, **environment: str) -> Settings:
    return serve.parse(list(map(str, flags)), environment)


def test_flag_beats_variable_beats_file(tmp_path: Path) -> None:
    (config := tmp_path / "c.yaml").write_text("port: 1\nthreads: 1\npage_size: 1\ndisable_graph: yes\n")
    settings = parse("--config", config, "--port", 3, "--disable-cuda-graph=false", BATON_PORT="2", BATON_THREADS="2")
    assert settings == Settings.of(port=3, threads=2, page_size=1)
    assert parse(BATON_CONFIG=str(config)).compute.disable_graph


@pytest.mark.parametrize(
    "content",
    [
        b"version: 1\nmodel_path: 007\nhost_memory:\xc2\xa02\n",
        b"\xef\xbb\xbfmodel-path: '007'\r\n\r\nhost-memory: 2.0 # GiB\r\n",
        "---\nmodel: 007\nhost_memory: 2e0\nthreads:\ndisaggregation_mode: null".encode("utf-16"),
        b"model_path:\t007\t# a folder\n\t\nhost_memory: \t2\t\n\t# the end",
        b'{"model_path": "007", "host_memory": 2, "context_length": null}',
        b"model_path: 007\nhost_memory: 2\nallowed_origins: []\nallowed_hosts: [ ]\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path: Path, content: bytes) -> None:
    (tmp_path / "c.yaml").write_bytes(content)
    assert parse("--config", tmp_path / "c.yaml") == Settings.of(model_path="007", host_memory=2.0)


@pytest.mark.parametrize(
    "content",
    [
        "speculative-config:\n  method: ngram\n  model:\n  num_speculative_tokens: 3\nlora-paths:\n  007: /a\n  b: /b",
        'speculative_config: {"method": "ngram", "num_speculative_tokens": 3}\ncudagraph_capture_sizes: [1, 2]\n'
        "hf_overrides: {}\nlora_modules:\n- {name: 007, path: /a}\n- b=/b",
    ],
)
def test_what_is_json_in_a_flag_may_be_a_section_in_a_file(tmp_path: Path, content: str) -> None:
    (tmp_path / "c.yaml").write_text(content)
    expected = Settings.of(speculative_algorithm="NGRAM", speculative_num_steps=3, lora_paths=["007=/a", "b=/b"])
    assert parse("--config", tmp_path / "c.yaml") == expected


def test_an_alias_stands_for_its_anchor(tmp_path: Path) -> None:
    (tmp_path / "c.yaml").write_text(
        "model: &m x\nserved_model_name: *m\nallowed_hosts: [*m, b]\nlora_paths:\n  a: &p /a\n  b: *p"
    )
    expected = Settings.of(model_path="x", served_model_name="x", allowed_hosts=["x", "b"], lora_paths=["a=/a", "b=/a"])
    assert parse("--config", tmp_path / "c.yaml") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\nmodle_path: x", "line 2: unknown key 'modle_path'; did you mean model_path"),
        ("port: many", "line 1: port must be a whole number, got 'many'"),
        ("port: 1\n\npage_size: 0", "line 3: page_size must be between 1 and 1024, got 0"),
        ("port: 1\nspeculative_algorithm: EAGLE3\nnode_rank: 2", "line 3: node_rank must be less than --nnodes"),
        ("model: a\nmodel-path: b", "line 2: model_path is set twice"),
        ("server:\n  port: 1", "line 1: a setting has one plain value"),
        ("port: 1\nhost: 'a", "not valid YAML"),
        ("sections: {a: 1}\nversion: 2", "line 2: this release of Baton reads only `version: 1`"),
        ("port=1", "must hold one `key: value`"),
        ("port: [1]", "line 1: a setting has one plain value"),
        ("port: 1\nallowed_origins: *", "line 2: not valid YAML: put the value in quotes"),
        ("host: ::", "line 1: not valid YAML: put the value in quotes"),
        ("port: 1\n---\nthreads: 1", "line 2: not valid YAML: a config has no `---` below"),
        ("lora_paths: &a [*a]", "nested too deeply"),
        ("lora_paths: {{a: b}: c}", "line 1: a key is plain text"),
        ("host: a\n  b", "line 1: a value must end on its key's line"),
        pytest.param(f"port: 1\nlora_paths: {DOUBLING}", "line 2: with each alias written out", id="aliases"),
        pytest.param(f"version: {DOUBLING}", "line 1: with each alias written out", id="aliases as the version"),
        pytest.param(f"? {DOUBLING}\n: 1", "line 1: with each alias written out", id="aliases as a key"),
        ("hf_overrides:\n  rope_theta: 1", "line 1: hf_overrides is not supported"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path: Path, content: str, message: str) -> None:
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(LaunchError, match=message):
        parse("--config", tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("serve --max-total-token 5", "did you mean --max-total-tokens?"),
        ("serve --device tpu", "--device must be one of auto"),
        ("serve --host-memory nan", "--host-memory must be a number"),
        ("serve --port 70000", "--port must be between"),
        ("serve --port", "--port: expected one argument"),
        ("serve -threads 2", "did you mean --threads?"),
        ("serve --fresh=", "--fresh must be true or false"),
        ("serve --port 1 my/model", "--model-path"),
        ("serve --config /no/such.yaml", "cannot read /no/such.yaml"),
        ("serve --disaggregation-mode decode", "is for `baton worker`"),
        ("router --model-path m", "--worker-endpoint must be given"),
        ("worker --model-path m", "--router must be given"),
        ("srve", "unknown command srve"),
    ],
)
def test_a_bad_command_line_gets_one_line(flags: str, message: str) -> None:
    with Command(*flags.split()) as command:
        assert command.process.wait() == 1
        (line,) = command.log().splitlines()
    assert message in line


def test_a_flag_may_be_spelled_in_any_of_its_ways() -> None:
    flags = "--tensor_parallel_size=2", "--fresh", "--device", "CPU", "--allowed-hosts", '["a", "b"]', "--host=-x"
    expected = Settings.of(tp_size=2, fresh=True, device="cpu", allowed_hosts=["a", "b"], host="-x", dp_size=3)
    assert parse(*flags, BATON_DATA_PARALLEL_SIZE="3") == expected
    assert parse("--tp", 2, "--dp", 3, "--max-model-len", 99) == Settings.of(tp_size=2, dp_size=3, context_length=99)
    with pytest.raises(LaunchError, match="BATON_DATA_PARALLEL_SIZE must be a whole number"):
        parse(BATON_DATA_PARALLEL_SIZE="x")
    with pytest.raises(LaunchError, match="--port must be between 0 and 65535, got -1"):
        parse("--port", -1)


def test_only_a_near_miss_among_variables_gets_a_warning(capsys: pytest.CaptureFixture[str]) -> None:
    assert parse(BATON_CPU_TIER="avx2", BATON_MODEL_PTH="m", BATON_PORT="") == Settings()
    assert capsys.readouterr().err == "baton: ignoring BATON_MODEL_PTH; did you mean BATON_MODEL_PATH?\n"


def report_settings(settings: Settings) -> list[object]:
    return [settings.flat(), os.environ.get("BATON_API_KEY")]


def received_by_a_worker(settings: Settings, monkeypatch: pytest.MonkeyPatch) -> Settings:
    monkeypatch.setattr(supervisor, "_TARGET", f"{__name__}:report_settings")
    child = supervisor._Worker(settings, "").child
    assert child.has_ended(within=60)
    values, inherited_key = child.news["result"]
    assert inherited_key is None
    return Settings.of(**values)


def test_a_child_gets_exactly_its_settings(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("BATON_THREADS", "7")
    settings = Settings.of(model_path="a b", host_memory=1 / 3, disable_graph=True, disaggregation_mode="decode")
    assert received_by_a_worker(settings, monkeypatch) == settings


def test_a_tcp_endpoint_needs_the_cluster_key_and_a_local_one_a_private_folder() -> None:
    def checked(endpoint: str, key: str | None = KEY) -> str:
        return checked_endpoint(FleetSettings(router=endpoint, cluster_key=key), "router")

    assert [checked(f"tcp://{host}:5") for host in ("*", "[::1]")] == ["tcp://0.0.0.0:5", "tcp://[::1]:5"]
    for endpoint in ("tcp://127.0.0.1", "tcp://:5", "127.0.0.1:5", "ipc://", "ipc://@abstract"):
        with pytest.raises(LaunchError, match="--router must be given"):
            checked(endpoint)
    with pytest.raises(LaunchError, match="needs --cluster-key"):
        checked("tcp://127.0.0.1:5", None)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (folder := Path(name).resolve()).chmod(0o755)
        with pytest.raises(LaunchError, match="other users can enter"):
            checked(f"ipc://{folder}/router", None)
        assert checked(f"ipc://{folder}/new/router", None) == f"ipc://{folder}/new/router"
        assert (folder / "new").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "content", [f"{KEY}".encode(), f"\ufeff{KEY} \r\n\r\n".encode(), f"\n{KEY}\n".encode("utf-16")]
)
def test_a_key_file_reads_the_same_however_it_was_saved(tmp_path: Path, content: bytes) -> None:
    (path := tmp_path / "key").write_bytes(content)
    settings = parse("--api-key-file", path, "--cluster-key-file", path, BATON_ADMIN_API_KEY_FILE=str(path))
    assert settings == Settings.of(api_key=KEY, admin_api_key=KEY, cluster_key=KEY)
    assert parse("--api-key-file", path, BATON_API_KEY="weaker").http.api_key == KEY
    assert parse("--api-key", "stronger", BATON_API_KEY_FILE=str(path)).http.api_key == "stronger"


@pytest.mark.parametrize(
    ("flags", "file", "message"),
    [
        (["--api-key", ""], "", "--api-key is empty"),
        (["--api-key", "--fresh"], "", "--api-key: expected one argument"),
        (["--api-key", "-h"], "", "--api-key: expected one argument"),
        (["--config", f"--api-key={KEY}"], "", "--config: expected one argument"),
        (["--config", f"--api_key={KEY} x"], "", "--config: expected one argument"),
        (["--tp_size", f"--api-key={KEY}", "--tp-size", "1"], "", "--tp-size: expected one argument"),
        ([f"--help={KEY}"], "", "--help takes no value"),
        (["--api-key-file", ""], "", "--api-key-file is empty"),
        (["--api-key", "a", KEY], "", "unexpected argument"),
        ([f"--api-key {KEY}"], "", "unknown flag --api-key"),
        ([f"--api-kye={KEY}"], "", "did you mean --api-key"),
        (["--api-key", f"{KEY}é"], "", "one word of ASCII"),
        (["--api-key-file", KEY], "", "does not exist"),
        (["--cluster-key", KEY[:15]], "", "at least 16"),
        (["--api-key", KEY, "--allow-unauthenticated-admin"], "", "cannot go with"),
        (["--api-key", KEY, "--api-key-file", "FILE"], KEY, "not both"),
        (["--api-key-file", "FILE"], "\n", "is empty"),
        (["--api-key-file", "FILE"], f"{KEY}\n{KEY}", "only the key"),
        (["--api-key-file", "FILE"], f'"{KEY}"', "without quotes"),
        (["--api-key-file", "FILE"], f"BATON_API_KEY={KEY}", "no NAME= before it"),
        (["--api-key", "$(API_KEY)"], "", "names a variable"),
        (["--config", "FILE"], "api_key: $API_KEY", "line 1: api_key names a variable"),
        (["--config", "FILE"], f"api_key: ${{KEY:-{KEY}}}", "line 1: api_key names a variable"),
        (["--config", "FILE"], f"api_key: #{KEY}", "line 1: api_key is empty"),
        (["--config", "FILE"], f"api_key: *{KEY}", "not valid YAML"),
        (["--config", "FILE"], f"{{api_key:{KEY}}}", "a space after the colon"),
        (["--config", "FILE"], f"api_key {KEY}: x", "a space after the colon"),
        (["--config", "FILE"], f"port: 1\n api_key:{KEY}", "line 1: a value must end on its key's line"),
        (["--config", "FILE"], f"model_path: m\n\n\tapi_key:{KEY}", "line 1: a value must end on its key's line"),
        (["--config", "FILE"], f"model_path:\n api_key={KEY}", "line 1: a value must end on its key's line"),
        (["--config", "FILE"], f"port: 1 api_key:{KEY}", "got '1' and more"),
        (["--port", f"1 --api-key {KEY}"], "", "got '1' and more"),
        ([f"api_key={KEY}"], "", "unexpected argument api_key;"),
    ],
)
def test_a_mistake_with_a_key_is_refused_without_showing_it(
    tmp_path: Path, flags: list[str], file: str, message: str
) -> None:
    (tmp_path / "file").write_text(file)
    with pytest.raises(LaunchError, match=message) as refusal:
        parse(*(tmp_path / "file" if each == "FILE" else each for each in flags))
    assert KEY[:8] not in str(refusal.value)


@pytest.mark.parametrize("line", ["--api-key=@ serve", "--api-key @ serve", "health --health-dir d --api-key=@"])
def test_a_misplaced_key_is_not_shown(line: str, capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(line.replace("@", KEY).split()))
    message = capsys.readouterr().err
    assert "--api-key" in message and KEY[:8] not in message


def test_an_empty_variable_never_leaves_a_server_open() -> None:
    with pytest.raises(LaunchError, match="BATON_API_KEY is empty"):
        parse(BATON_API_KEY="")


def test_a_worker_gets_the_cluster_key_alone(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("BATON_API_KEY", "inherited")
    settings = Settings.of(api_key="client", admin_api_key="admin", cluster_key=KEY)
    assert received_by_a_worker(settings, monkeypatch) == Settings.of(cluster_key=KEY)
    assert worker.parse(["--api-key-file", "/only/on/the/router"], {}) == Settings()
    assert repr(settings) == repr(Settings()) and settings.public() == Settings().public()


def test_version(capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.removeprefix("baton ")[0].isdigit()


def test_the_front_end_never_imports_torch() -> None:
    check = "import sys, baton.cli.serve, baton.launch.frontend; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True, timeout=60) == "set()\n"


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_example_configs_load(path: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    if (command := path.stem.partition("-")[0]) in ("predict", "recommend"):
        (scenario,) = (each for each in module_of(command).parse(["--config", str(path)]) if isinstance(each, Scenario))
        assert scenario.layout().workers
    else:
        assert parse("--config", path).model.model_path.startswith("HuggingFaceTB/")
