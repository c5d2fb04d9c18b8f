"""Reading memory limits from synthetic trees."""

import pytest

from cpulaunch.host import memory as limits
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.dump import make_dump, open_dump
from cpulaunch.host.machine import read_machine
from cpulaunch.host.sysroot import Sysroot
from tests.host.test_machine import BASE, CGROUP, v1
from tests.support.machines import cgroup_v2, write
from tests.support.running import run, run_json

MIB = 1 << 20
MACHINE = {"proc/meminfo": "MemTotal: 8388608 kB\nMemFree: 1 kB\nMemAvailable: 6291456 kB\nHugePages_Total: 0"}
V1 = v1("/a/b", point="/sys/fs/cgroup/memory", options="memory")
UNLIMITED = 9223372036854771712


def level(folder, stat=None, **sizes):
    tree = {f"{CGROUP}/{folder}/memory.{name}": size * MIB if 0 <= size < MIB else size for name, size in sizes.items()}
    return tree | {f"{CGROUP}/{folder}/memory.stat": "\n".join(f"{k} {v * MIB}" for k, v in (stat or {}).items())}


CASES = {
    "no cgroup": ({}, 8192, 2048, "meminfo"),
    "v2, unlimited": (cgroup_v2("/a") | {f"{CGROUP}/a/memory.max": "max"}, 8192, 2048, "meminfo"),
    "v2": (cgroup_v2("/a") | level("a", max=500, current=100), 500, 100, "a/memory.max"),
    "high": (cgroup_v2("/a") | level("a", max=500, high=400, current=100), 400, 100, "a/memory.high"),
    "page cache is no use, and tmpfs is": (
        cgroup_v2("/a") | level("a", {"active_file": 90, "inactive_file": 200, "shmem": 50}, max=500, current=490),
        *(500, 200, "a/memory.max"),
    ),
    "a parent that a sibling has filled": (
        cgroup_v2("/a/b") | level("a/b", max=500, current=100) | level("a", max=1000, current=900),
        *(1000, 900, "a/memory.max"),
    ),
    "a limit above the machine's": (cgroup_v2("/a") | level("a", max=9000, current=1), 8192, 2048, "meminfo"),
    "v1, unlimited": (V1 | level("memory/a/b", limit_in_bytes=UNLIMITED, usage_in_bytes=5), 8192, 2048, "meminfo"),
    "v1, on the parent": (
        V1 | level("memory/a", {"inactive_file": 1, "total_inactive_file": 60}, limit_in_bytes=500, usage_in_bytes=100),
        *(500, 40, "a/memory.limit_in_bytes"),
    ),
    "v1, on a hidden ancestor": (
        V1 | level("memory", {"hierarchical_memory_limit": 300}, limit_in_bytes=UNLIMITED, usage_in_bytes=100),
        *(300, 100, "memory/memory.stat"),
    ),
    "v1, kernel caches are no use": (
        V1 | level("memory/a", limit_in_bytes=1000, usage_in_bytes=980, **{"kmem.usage_in_bytes": 800}),
        *(1000, 180, "a/memory.limit_in_bytes"),
    ),
    "ZFS's cache is no use, down to its least size": (
        {"proc/spl/kstat/zfs/arcstats": f"9 1 0x01 147\nname type data\nc_min 4 {256 * MIB}\nsize 4 {1280 * MIB}"},
        *(8192, 1024, "meminfo"),
    ),
    "garbled": (cgroup_v2("/a") | {f"{CGROUP}/a/memory.max": "lots"}, 8192, 2048, "meminfo"),
}


@pytest.mark.parametrize(("tree", "limit", "used", "source"), CASES.values(), ids=CASES)
def test_the_limit_with_the_least_room_is_read_and_survives_a_dump(tmp_path, tree, limit, used, source):
    root = Sysroot(str(write(tmp_path / "root", BASE, MACHINE, tree)))
    memory = read_machine(root).memory
    assert (memory.limit, memory.used, memory.source.endswith(source)) == (limit * MIB, used * MIB, True)
    (tmp_path / "dump").write_bytes(make_dump(root))
    assert read_machine(open_dump(str(tmp_path / "dump"))).memory[:3] == memory[:3]


FULL = "MemTotal: 8388608 kB\nMemAvailable: 1024 kB\nAnonPages: 1048576 kB\nShmem: 1048576 kB\n"
SWAP = {"proc/meminfo": FULL + "SwapFree: 1048576 kB"}
ON_V2 = cgroup_v2("/a") | level("a", max=500, current=100)
ON_V1 = V1 | level("memory/a", limit_in_bytes=500, usage_in_bytes=100)
ROOM = {
    "memory that no program holds may come back": ({}, 6144),
    "the machine's swap": (SWAP, 7168),
    "a cgroup with no swap": (ON_V2, 400),
    "a cgroup that may swap": (SWAP | ON_V2, 1424),
    "one that may not": (SWAP | ON_V2 | level("a", **{"swap.max": 0}), 400),
    "one that may swap a little": (SWAP | ON_V2 | level("a", **{"swap.max": 50, "swap.current": 20}), 430),
    "v1": (SWAP | ON_V1 | level("memory/a", **{"memsw.limit_in_bytes": 550, "memsw.usage_in_bytes": 120}), 430),
}


@pytest.mark.parametrize(("tree", "free"), ROOM.values(), ids=ROOM)
def test_a_refusal_counts_all_the_room_that_there_may_be(tmp_path, tree, free):
    root = Sysroot(str(write(tmp_path, BASE, {"proc/meminfo": FULL}, tree)))
    assert limits.certain(root, Cgroups(root)).free == free * MIB


def test_the_verbs_show_it(tmp_path):
    root = write(tmp_path, BASE, MACHINE, cgroup_v2("/a") | level("a", max=350, current=340))
    for verb in "topology", "doctor", "--dry-run":
        assert "340 MiB of 350 MiB are in use" in run(verb, "--sysroot", root).stdout
    assert [one["code"] for one in run_json("doctor", "--json", "--sysroot", root)["findings"]] == [
        "memory-nearly-full"
    ]
