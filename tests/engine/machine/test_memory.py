import ctypes

from engine.machine.memory import available_memory, return_freed_memory


def memory_under(root, membership, files, **options):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": membership}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return available_memory(root, **options)


def test_a_cgroup_v2_ancestor_limits_memory(tmp_path):
    files = {
        "pod/memory.max": 5000,
        "pod/memory.current": 3000,
        "pod/memory.stat": "anon 2000\ninactive_file 700\nactive_file 300",
        "pod/app/memory.max": "max",
        "pod/app/memory.current": 100,
    }
    assert memory_under(tmp_path, "0::/pod/app", files) == 3000


def test_a_cgroup_v1_mounted_at_the_containers_own_level_limits_memory(tmp_path):
    files = {"memory/memory.limit_in_bytes": 5000, "memory/memory.usage_in_bytes": 1000}
    assert memory_under(tmp_path, "3:cpu:/x\n2:memory:/docker/abc", files) == 4000


def test_without_a_limit_the_machine_decides(tmp_path):
    files = {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": 1000}
    assert 2**20 < memory_under(tmp_path, "2:memory:/", files) < 2**50


def test_the_lower_of_the_two_limits_counts(tmp_path):
    for most, high, free in ((5000, 4000, 3000), ("max", 4000, 3000), (3000, 4000, 2000)):
        files = {"memory.max": most, "memory.high": high, "memory.current": 1000}
        assert memory_under(tmp_path, "0::/", files) == free


def test_shared_weights_count_as_free_only_where_they_are_charged(tmp_path):
    files = {"pod/memory.max": 9000, "pod/memory.current": 4000, "pod/memory.stat": "shmem 3000"}
    files |= {"pod/app/memory.max": 5000, "pod/app/memory.current": 100, "pod/app/memory.stat": "shmem 0"}
    assert memory_under(tmp_path, "0::/pod/app", files, shared=2000) == 4900
    assert memory_under(tmp_path, "0::/pod", files, shared=2000) == 7000


def test_a_c_library_without_malloc_trim_does_not_stop_a_load(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: object())
    return_freed_memory()
