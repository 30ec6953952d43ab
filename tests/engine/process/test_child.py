"""Children: what they get, how their ends are reported, and that none outlives its parent."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from disagg.workers.topology import ENGINE_MODULES
from engine.process.child import Child, stop
from engine.process.fork_server import ForkServer
from tests.engine.process.targets import HERE, Point
from tests.processes import alive, wait_until

SECONDS = 60


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """One of the test's own, since some tests kill it."""
    monkeypatch.setattr("engine.process.child.server", server := ForkServer())
    yield server
    server.close()


def finished(child):
    assert child.has_ended(within=SECONDS)
    return child


def running(child):
    return psutil.Process(wait_until(lambda: child.pid))


def test_a_child_gets_typed_arguments_sockets_and_its_parents_present_surroundings(
    server, monkeypatch, tmp_path, capfd
):
    finished(Child("first", "os:getpid"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATE", "\udcff")
    monkeypatch.setenv("BATON_API_KEY", "secret")
    point, (ours, theirs) = Point(float("inf"), "\udcfe"), socket.socketpair()
    with ours, theirs:
        child = finished(Child("second", f"{HERE}:describe", point, sockets=[theirs]))
        assert ours.recv(10) == b"hello"
    variables = {name: value for name, value in os.environ.items() if value != "secret"}
    assert child.news["result"] == [repr(point), str(tmp_path), variables, server.pid]
    assert child.cause == "exit code 0" and capfd.readouterr().err == "printed\n"


@pytest.mark.parametrize(
    ("target", "how", "cause", "has_traceback"),
    [
        (f"{HERE}:end", "refusal", "change this", False),
        (f"{HERE}:end", "bug", "KeyError: 'xxx", True),
        (f"{HERE}:end", "exit", "exit code 7", False),
        ("no_such_module:end", "", "ModuleNotFoundError: No module named 'no_such_module'", True),
    ],
)
def test_an_end_has_its_cause(target, how, cause, has_traceback):
    child = finished(Child("ending", target, how))
    assert child.cause.startswith(cause) and bool(child.news.get("traceback")) == has_traceback


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "it was killed"), (signal.SIGTERM, "signal 15 (Term")])
def test_a_signal_is_named(number, cause):
    process = running(child := Child("sleeper", f"{HERE}:sleep"))
    assert process.name() == "sleeper"
    process.send_signal(number)
    assert finished(child).cause.startswith(cause) and not process.is_running()


@pytest.mark.parametrize("target", ["sleep", "hold_the_gil"])
@pytest.mark.parametrize("server_is_dead", [False, True])
def test_even_a_stopped_or_wedged_child_dies_with_its_parent(server, target, server_is_dead):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(SECONDS)
        parent = Child("parent", f"{HERE}:start_a_child", target, sockets=[theirs])
        grandchild = psutil.Process(int(ours.recv(20)))
    assert grandchild.ppid() == server.pid
    if server_is_dead:
        os.kill(server.pid, signal.SIGKILL)
        wait_until(lambda: grandchild.ppid() != server.pid)
    if target == "sleep":
        grandchild.suspend()
    assert alive(grandchild)
    running(parent).kill()
    wait_until(lambda: not alive(grandchild))


def test_a_killed_server_is_replaced_and_takes_no_child_with_it(server):
    process, first = running(old := Child("old", f"{HERE}:sleep")), psutil.Process(server.pid)
    first.kill()
    wait_until(lambda: not alive(first))
    assert finished(Child("new", "os:getppid")).news["result"] == server.pid != first.pid
    assert alive(process) and not old.has_ended() and not first.is_running()
    stop([old])
    assert old.has_ended() and "fork server has died" in old.cause


def test_an_import_that_crashes_the_server_is_reported(monkeypatch, tmp_path):
    (tmp_path / "crashing.py").write_text("import os; os._exit(9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert finished(Child("child", "crashing:main")).cause == "the fork server ended: exit code 9"


def test_a_stopped_server_is_woken(server):
    running(old := Child("old", f"{HERE}:sleep"))
    os.kill(server.pid, signal.SIGSTOP)
    assert finished(Child("new", "os:getpid")).cause == "exit code 0"
    os.kill(server.pid, signal.SIGSTOP)
    stop([old])
    assert old.cause.startswith("it was killed")


def test_a_child_that_is_stopped_during_the_import_ends_at_once_and_never_runs(monkeypatch, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    (tmp_path / "slow_import.py").write_text(f"open({str(gate)!r}).read()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    child = Child("early", "os:mkdir", str(tmp_path / "ran"), preload=["slow_import"])
    stop([child], grace=SECONDS)
    assert child.has_ended()
    gate.write_text("")
    wait_until(lambda: child.has_ended() and "code" in child.news)
    assert not (tmp_path / "ran").exists()


def test_a_script_needs_no_main_guard_and_its_folder_shadows_nothing(tmp_path):
    for name in ("server", "json", "msgspec"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "script.py").write_text(
        "from engine.process.child import Child\n"
        "print('once')\n"
        "child = Child('child', 'os:getppid')\n"
        "print(child.has_ended(within=60), child.news['result'])"
    )
    once, ended, server = subprocess.check_output([sys.executable, "-P", "script.py"], cwd=tmp_path, timeout=90).split()
    assert (once, ended) == (b"once", b"True") and not psutil.pid_exists(int(server))


@pytest.mark.parametrize("spoil", ["os.chmod('.', 0)", "os.rmdir(os.getcwd())"])
def test_the_working_folder_may_be_closed_or_gone(tmp_path, spoil):
    script = f"import os; from engine.process.child import Child; {spoil}; child = Child('child', 'os:getpid')\n"
    script += "print(child.has_ended(within=60), child.cause)"
    as_a_user = [] if os.getuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all"]
    (folder := tmp_path / "folder").mkdir()
    said = subprocess.check_output([*as_a_user, sys.executable, "-P", "-c", script], cwd=folder, timeout=90)
    assert said == b"True exit code 0\n"


@pytest.mark.slow
def test_with_everything_imported_the_server_has_one_thread_and_no_cuda():
    preload = ["tests.engine.process.cuda_spy", *ENGINE_MODULES, "disagg.workers.processes", "disagg.weights.receiver"]
    child = finished(Child("probe", f"{HERE}:threads_and_cuda", preload=preload))
    assert child.news["result"] == [1, [], False]
