"""Reading synthetic /proc and /sys trees."""

import os

import pytest

from cpulaunch.core.model import Request
from cpulaunch.errors import LimitError
from cpulaunch.host.dump import make_dump, open_dump
from cpulaunch.host.machine import read_machine
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.planning.allocator import allocate
from tests.support.machines import CPU, NODE, V2_MOUNT, cgroup_v2, files, machine, write

BASE = files(machine())
CGROUP = "sys/fs/cgroup"


@pytest.fixture
def read(tmp_path):
    return lambda *trees: read_machine(Sysroot(str(write(tmp_path, *trees))))


def text(groups):
    return " ".join(map(str, groups))


def v1(cgroup, root="/", point="/sys/fs/cgroup/cpu,cpuacct", options="cpu,cpuacct"):
    mount = f"31 20 0:27 {root} {point} rw shared:9 - cgroup cgroup rw,{options}"
    return {"proc/self/cgroup": f"4:{options}:{cgroup}", "proc/self/mountinfo": mount}


def cfs(folder, quota, period=100000):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": period}


QUOTAS = {
    "v2": (cgroup_v2(cpu_max="400000 100000"), 4),
    "v2, unlimited": (cgroup_v2(cpu_max="max 100000"), None),
    "on the parent": (cgroup_v2("/a/b", cpu_max="max 100000") | {f"{CGROUP}/a/cpu.max": "400000 100000"}, 4),
    "no leaf file": (cgroup_v2("/a/b") | {f"{CGROUP}/a/cpu.max": "150000 100000"}, 1.5),
    "the lowest wins": (cgroup_v2("/a/b", cpu_max="800000 100000") | {f"{CGROUP}/cpu.max": "50000 25000"}, 2),
    "colons": (cgroup_v2("/system.slice/pod1.slice:cri-containerd:ab12", cpu_max="300000 100000"), 3),
    "a mounted subtree": (
        {
            "proc/self/cgroup": "0::/kubepods/pod1/a",
            "proc/self/mountinfo": V2_MOUNT.replace(" / ", " /kubepods/pod1 "),
            f"{CGROUP}/a/cpu.max": "200000 100000",
        },
        2,
    ),
    "outside the namespace": (
        cgroup_v2("/") | {"proc/self/cgroup": "0::/../x", f"{CGROUP}/cpu.max": "1000 1000"},
        None,
    ),
    "v1": (v1("/job") | cfs(f"{CGROUP}/cpu,cpuacct/job", 250000), 2.5),
    "v1, unlimited": (v1("/job") | cfs(f"{CGROUP}/cpu,cpuacct/job", -1), None),
    "a period of 0": (v1("/job") | cfs(f"{CGROUP}/cpu,cpuacct/job", 1000, 0), None),
    "Docker on v1": (v1("/docker/ab", root="/docker/ab") | cfs(f"{CGROUP}/cpu,cpuacct", 200000), 2),
    "a sibling's mount": (v1("/docker/abc", root="/docker/ab") | cfs(f"{CGROUP}/cpu,cpuacct", 200000), None),
    "a space in the path": (v1("/", point=r"/my\040groups") | cfs("my groups", 100000), 1),
    "only /proc/mounts": (
        {"proc/self/cgroup": "2:cpu:/docker/ab", "proc/mounts": "cgroup /cg cgroup rw,cpu 0 0"} | cfs("cg", 300000),
        3,
    ),
    "no mount": ({"proc/self/cgroup": "0::/job"}, None),
}


@pytest.mark.parametrize(("tree", "quota"), QUOTAS.values(), ids=QUOTAS)
def test_quota(read, tree, quota):
    found = read(BASE, tree)
    assert (found.quota, found.notes) == (quota, ())


def status(cpus):
    return {"proc/self/status": f"Name:\tx\nCpus_allowed_list:\t{cpus}"}


ALLOWED = {
    "effective, not requested": (cgroup_v2(cpuset_cpus="", cpuset_cpus_effective="0-3"), "0-3"),
    "from the parent": (cgroup_v2("/a/b") | {f"{CGROUP}/a/cpuset.cpus.effective": "4-7"}, "4-7"),
    "Slurm": (cgroup_v2(cpuset_cpus_effective="0-15") | status("4-5,12-13"), "4-5,12-13"),
    "offline CPUs in the mask": (status("0-31"), "0-15"),
    "a contradiction": (cgroup_v2(cpuset_cpus_effective="0-3") | status("8-9"), "8-9"),
    "noprefix": (
        {
            "proc/self/cpuset": "/j",
            "proc/mounts": "x /dev/cpuset cgroup rw,cpuset,noprefix 0 0",
            "dev/cpuset/j/cpus": 5,
        },
        "5",
    ),
}


@pytest.mark.parametrize(("tree", "allowed"), ALLOWED.values(), ids=ALLOWED)
def test_allowed_cpus(read, tree, allowed):
    assert str(read(BASE, tree).allowed) == allowed


def test_each_controller_comes_from_the_hierarchy_that_has_it(read):
    mounts = v1("/a")["proc/self/mountinfo"] + "\n" + V2_MOUNT.replace("/sys/fs/cgroup", "/unified")
    tree = {
        "proc/self/cgroup": "4:cpu,cpuacct:/a\n0::/b",
        "proc/self/mountinfo": mounts,
        "unified/b/cpuset.cpus.effective": "2-3",
        "unified/b/cpu.max": "700000 100000",
    }
    found = read(BASE, tree, cfs(f"{CGROUP}/cpu,cpuacct/a", 100000))
    assert (str(found.allowed), found.quota) == ("2-3", 1)


def cpuinfo(*rows):
    blocks = (f"processor\t: {cpu}\nphysical id\t: {package}\ncore id\t\t: {core}\n" for cpu, package, core in rows)
    return {"proc/cpuinfo": "\n".join(blocks)}


def siblings(name, *values):
    return {f"{CPU}/cpu{cpu}/topology/{name}": value for cpu, value in enumerate(values)}


CORES = {
    "lists beat core ids": (
        siblings("thread_siblings_list", "0-1", "0-1", "2-3", "2-3") | cpuinfo(*((cpu, 0, 0) for cpu in range(4))),
        "0-1 2-3",
    ),
    "masks": (siblings("thread_siblings", "00,00000005", "0a", "05", "0a"), "0,2 1,3"),
    "NUL bytes": (siblings("core_cpus_list", b"0-1\n\0", b"0-1\n\0"), "0-1"),
    "core ids repeat across packages": (cpuinfo((0, 0, 0), (1, 1, 0), (2, 0, 0), (3, 1, 0)), "0,2 1,3"),
    "ARM": ({"proc/cpuinfo": "processor\t: 0\nBogoMIPS\t: 50\n\nprocessor\t: 1\nBogoMIPS\t: 50\n"}, "0 1"),
    "gVisor": ({f"{CPU}/online": "0-2"}, "0 1 2"),
    "an offline sibling": (siblings("thread_siblings_list", "0-1", "0-1", "2") | {f"{CPU}/cpu1/online": 0}, "0 2"),
}


@pytest.mark.parametrize(("tree", "cores"), CORES.values(), ids=CORES)
def test_cores(read, tree, cores):
    assert text(read(tree).cores) == cores


@pytest.mark.parametrize("online", ["0-31", "0-3"])
def test_lxcfs_hides_no_real_id(read, online):
    renumbered = cpuinfo(*((cpu, 0, cpu) for cpu in range(4))) | {f"{CPU}/online": online}
    found = read(files(machine((16,))), cgroup_v2(cpuset_cpus_effective="8-9,24-25"), renumbered)
    assert text(core for core in found.cores if core <= found.allowed) == "8,24 9,25"


def test_nodes_without_cpus_memory_or_permission(read):
    tree = {
        f"{NODE}/node250/cpulist": "",
        f"{NODE}/has_memory": "0,250",
        f"{NODE}/node1/distance": "21 10 12",
    }
    found = read(BASE, tree)
    assert (list(found.nodes), str(found.memory_nodes)) == ([0, 1, 250], "0,250")
    assert found.nearest_memory == {1: {250}}
    assert read(cgroup_v2(cpuset_mems_effective="0-1")).memory_nodes == {0}


def test_a_kernel_without_numa(read):
    found = read({f"{CPU}/online": "0-1"})
    assert (found.nodes, found.memory_nodes, found.l3, found.packages) == (None,) * 4


@pytest.mark.parametrize(
    ("name", "speeds", "kinds", "efficiency"),
    [
        ("cpufreq/cpuinfo_max_freq", [5000, 5200, 3900, 3900], "0-1 2-3", "2-3"),
        ("cpu_capacity", [718, 731, 997, 1017, 1024], "2-4 0-1", "0-1"),
        ("cpu_capacity", [280, 855, 855, 1024], "3 1-2 0", "0"),
        ("cpufreq/cpuinfo_max_freq", [5250, 5250, 5750, 5750], "", ""),
    ],
)
def test_kinds(read, name, speeds, kinds, efficiency):
    found = read({f"{CPU}/cpu{cpu}/{name}": speed for cpu, speed in enumerate(speeds)})
    assert (text(found.kinds or ()), str(found.efficiency)) == (kinds, efficiency)


@pytest.mark.parametrize("name", ["cpufreq/cpuinfo_max_freq", "cpu_capacity"])
@pytest.mark.parametrize(("vendor", "masks"), [("AuthenticAMD", "0-5 6-11"), ("GenuineIntel", "0-1 2-3")])
def test_amds_compact_cores_are_not_efficiency_cores(read, name, vendor, masks):
    speeds = {f"{CPU}/cpu{cpu}/{name}": 5158000 if cpu % 12 < 4 else 3289000 for cpu in range(24)}
    found = read(files(machine((12,))), speeds, {"proc/cpuinfo": f"processor\t: 0\nvendor_id\t: {vendor}"})
    assert text(worker.cpus for worker in allocate(found, Request(2)).workers) == masks


def test_intels_low_power_cores_are_a_kind_of_their_own(read):
    speeds = [4800, 4500, 3800, 3800, 2500, 2500]
    tree = {f"{CPU}/cpu{cpu}/cpufreq/cpuinfo_max_freq": speed for cpu, speed in enumerate(speeds)}
    found = read(tree, {"sys/devices/cpu_atom/cpus": "2-5"})
    assert (text(found.kinds), str(found.efficiency)) == ("0-1 2-3 4-5", "2-5")


ISOLATED = {
    "no file": ({}, ""),
    "none": ({f"{CPU}/isolated": ""}, ""),
    "null": ({f"{CPU}/isolated": "(null)"}, ""),
    "some are absent": ({f"{CPU}/isolated": "12-31"}, "12-15"),
    "a partition": (cgroup_v2(cpuset_cpus_partition="isolated", cpuset_cpus_effective="4-7"), "4-7"),
    "an invalid one": (cgroup_v2(cpuset_cpus_partition="isolated invalid (x)", cpuset_cpus_effective="4-7"), ""),
    "inside one": (
        cgroup_v2("/a", cpuset_cpus_partition="isolated", cpuset_cpus_effective="4-7")
        | cgroup_v2("/a/b", cpuset_cpus_partition="member"),
        "4-7",
    ),
}


@pytest.mark.parametrize(("tree", "isolated"), ISOLATED.values(), ids=ISOLATED)
def test_isolated_cpus_are_read_and_survive_a_dump(read, tmp_path, tree, isolated):
    found = read(BASE, tree)
    assert (str(found.isolated), found.notes) == (isolated, ())
    (tmp_path / "dump").write_bytes(make_dump(Sysroot(str(tmp_path))))
    assert read_machine(open_dump(str(tmp_path / "dump"))).isolated == found.isolated


def test_distances_are_used_only_if_every_row_makes_sense(read):
    rows = {f"{NODE}/node{node}/distance": row for node, row in enumerate(["10 12 20", "12 10 20", "20 20 10"])}
    assert read(files(machine((1, 1, 1))), rows).distances[1] == {0: 12, 1: 10, 2: 20}
    assert read({f"{NODE}/node2/distance": "10 20 20"}).distances is None


def test_a_garbled_file_degrades_to_the_next_source_with_a_note(read):
    found = read(siblings("thread_siblings_list", b"\xff\xfe", "0-1"), siblings("thread_siblings", "3", "3"))
    assert text(found.cores) == "0-1"
    assert "cpu0/topology/thread_siblings_list is garbled" in found.notes[0].message


def test_unreadable_files_neither_crash_nor_hang(read, tmp_path):
    write(tmp_path, cgroup_v2(cpu_stat=""))
    (tmp_path / CGROUP / "job/cpu.max").mkdir()
    os.mkfifo(tmp_path / CGROUP / "job/cpuset.cpus.effective")
    found = read(BASE)
    assert (found.quota, found.allowed) == (None, found.online)
    assert "cpu.max is unreadable" in found.notes[0].message


@pytest.mark.parametrize(("online", "limit"), [("0-8192", "8,192"), ("0," * (3 << 20), "4 MiB")], ids=["id", "size"])
def test_limits(read, online, limit):
    with pytest.raises(LimitError, match=limit):
        read({f"{CPU}/online": online})


def test_reading_grows_in_step_with_the_cpus(tmp_path):
    class Counting(Sysroot):
        size = 0

        def text(self, path):
            found = super().text(path)
            self.size += 1 + len(found or "")
            return found

    roots = [Counting(str(write(tmp_path / str(cores), files(machine((cores, cores)))))) for cores in (25, 256)]
    cpus = [len(read_machine(root).online) for root in roots]
    assert roots[1].size / roots[0].size < 1.5 * cpus[1] / cpus[0]
