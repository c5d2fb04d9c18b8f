"""The flags of run_cpu and ipexrun, and enclosing launchers."""

import os
import shlex
import sys

import pytest

from cpulaunch.core.cpuset import CpuSet
from tests.support.machines import cgroup_v2, files, machine, write
from tests.support.running import CPULAUNCH, WORKER, assert_refused, free_ports, parse_reports, reports, run, run_json


@pytest.fixture
def plan(tmp_path):
    def planned(line="", tree=None, **env):
        root = write(tmp_path, files(machine()), tree or {})
        return run_json("--dry-run", "--json", "--sysroot", root, *shlex.split(line), env=env)

    return planned


def started(plan):
    return " ".join(f"{CpuSet(worker['cpus'])}x{worker['threads']}" for worker in plan["workers"] if worker["start"])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--ninstances -1 --ncores_per_instance -1 --rank -1 --node_id -1 --log_path ''", "0-7x8"),
        ("--ninstances 0 --ncores-per-instance 0 --instance-idx '' --nodes-list '' --cores-list ''", "0-7x8"),
        ("--latency-mode", "0-3x4 4-7x4"),
        ("--latency_mode --ninstances 8 --use_logical_core", "0-3x4 4-7x4"),
        ("--throughput-mode", "0-3x4 4-7x4"),
        ("--multi_instance", "0-3x4 4-7x4"),
        ("--multi-instance --ninstances 1", "0-7x8"),
        ("--ninstances 4 --instance_idx 0,3", "0-1x2 6-7x2"),
        ("--nodes-list 1", "4-7x4"),
        ("--cores_list 2-3,10", "2-3,10x3"),
        ("--core_list '0, 1, 8, 9' --ncores_per_instance 4", "0-1,8-9x4"),
        ("--use_logical_core --ncores-per-instance 8", "0-3,8-11x8 4-7,12-15x8"),
        ("--use-logical-core --ncores-per-instance 1 --ninstances 2", "0x1 1x1"),
        ("--skip-cross-node-cores --ncores-per-instance 3", "0-2x3 4-6x3"),
        ("--bind-numa-node", "0-3x4"),
        ("--strategy scatter --ninstances 2 --ncores-per-instance 1", "0x1 4x1"),
        ("--strategy close --ninstances 2 --ncores-per-instance 1", "0x1 1x1"),
    ],
)
def test_placement_flags(plan, line, expected):
    assert started(plan(line)) == expected


@pytest.mark.parametrize(
    ("line", "backend"),
    [
        ("--disable-numactl", "taskset"),
        ("--disable_taskset", "numactl"),
        ("--disable-numactl --disable-taskset", "none"),
        ("--multi_task_manager taskset", "taskset"),
        ("--multi-task-manager none", "none"),
    ],
)
def test_backend_flags(plan, line, backend):
    assert plan(line)["backend"] == backend


def test_library_and_log_flags(plan, tmp_path):
    for name in "libtcmalloc.so", "libjemalloc.so":
        (tmp_path / name).symlink_to(os.path.realpath(sys.executable))

    def env(line):
        return plan(line, LD_LIBRARY_PATH=str(tmp_path))["workers"][0]["env"]

    assert env("--enable_tcmalloc")["LD_PRELOAD"].endswith(str(tmp_path / "libtcmalloc.so"))
    assert "dirty_decay_ms:-1" in env("--enable-jemalloc --benchmark")["MALLOC_CONF"]
    assert not {"LD_PRELOAD", "GLIBC_TUNABLES"} & env("--use-default-allocator --disable-iomp").keys()
    run("--log_path", tmp_path, "--log_file_prefix", "run", "--no_python", "echo", "hello")
    assert (tmp_path / "run-0.log").read_text() == "hello\n"


@pytest.mark.parametrize(
    ("line", "fragment"),
    [
        ("--nnodes 2", "mpirun or torchrun"),
        ("--master_addr=localhost", "--master-addr"),
        ("--auto-ipex", "never rewrites"),
        ("--latency-mode --throughput-mode", "conflicts"),
        ("--enable-tcmalloc --enable-jemalloc", "conflicts"),
        ("--backend numactl --disable-numactl", "conflicts"),
        ("--rank 0 --instance-idx 1", "conflicts"),
    ],
)
def test_refusals(line, fragment):
    assert_refused(run(*line.split(), "true"), fragment)


TORCHRUN = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
SLURM = {"SLURM_LOCALID": "3", "SLURM_NODEID": "2", "SLURM_STEP_TASKS_PER_NODE": "2(x2),4"}
BOUND = {"proc/self/status": "Cpus_allowed_list: 2-3,10-11"}
QUOTA = cgroup_v2(cpu_max="400000 100000")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "tree", "env", "expected"),
    [
        ("", {}, TORCHRUN, "4-7x4"),
        ("-n 2", {}, TORCHRUN, "4-5x2 6-7x2"),
        ("--ncores-per-instance 2", {}, TORCHRUN, "2-3x2"),
        ("", QUOTA, TORCHRUN, "4-7,12-15x2"),
        ("-n 2", QUOTA, TORCHRUN, "4-5,12-13x1 6-7,14-15x1"),
        ("--quota 4", {}, TORCHRUN, "4-7,12-15x2"),
        ("--quota 4 -n 2", {}, TORCHRUN, "4-5,12-13x1 6-7,14-15x1"),
        ("--quota 2", BOUND, TORCHRUN, "2-3,10-11x1"),
        ("--no-outer-launcher", {}, TORCHRUN, "0-7x8"),
        ("-n 4 --rank 0", {}, TORCHRUN, "0-1x2"),
        ("", {}, {"OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "0-1x2"),
        ("", BOUND, {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "2-3x2"),
        ("", {}, SLURM, "6-7x2"),
        ("", {}, SLURM | TORCHRUN, "4-7x4"),
        ("", BOUND, SLURM | {"SLURM_CPU_BIND_LIST": "0x0303,0x3030,0xC0C0,0x0C0C"}, "2-3x2"),
        ("", BOUND, SLURM | {"SLURM_CPUS_ON_NODE": "16"}, "2-3x2"),
        ("", BOUND, SLURM | {"SLURM_CPUS_ON_NODE": "4"}, "11x1"),
        ("", {}, {"SLURM_LOCALID": "0", "SLURM_TASKS_PER_NODE": "4"}, "0-7x8"),
        ("", {}, {"SLURM_LOCALID": "0", "SLURM_TASKS_PER_NODE": "4", "SLURM_STEP_ID": "0"}, "0-1x2"),
        ("", {}, SLURM | {"SLURM_STEP_ID": "4294967290"}, "0-7x8"),
    ],
)
def test_a_local_rank_takes_its_share(plan, line, tree, env, expected):
    assert started(plan(line, tree, **env)) == expected


@pytest.mark.parametrize(("line", "tree", "ports"), [("", {}, [9001]), ("", BOUND, [9001]), ("-n 2", {}, [9002, 9003])])
def test_ranks_and_ports_stay_distinct_across_local_ranks(plan, line, tree, ports):
    workers = [one["env"] for one in plan(f"--base-port 9000 {line}", tree, **TORCHRUN)["workers"] if one["start"]]
    assert (
        [int(env["PORT"]) for env in workers] == [9000 + int(env["CPULAUNCH_WORKER_RANK"]) for env in workers] == ports
    )


def test_workers_under_an_outer_rank_are_tagged_and_logged_by_their_own_ranks(tmp_path):
    for rank in "01":
        options = "-n", 2, "--prefix", "--log-dir", tmp_path
        result = run(*options, "printenv", "CPULAUNCH_WORKER_RANK", env=TORCHRUN | {"LOCAL_RANK": rank})
    assert sorted(result.stdout.splitlines()) == ["[2] 2", "[3] 3"]
    assert "worker 3: CPUs" in result.stderr
    assert [(tmp_path / f"worker-{rank}.log").read_text() for rank in range(4)] == ["0\n", "1\n", "2\n", "3\n"]


@pytest.mark.parametrize("options", [[], ["-n", 2]])
def test_a_second_outer_rank_with_listen_is_told_of_base_port(launch, options):
    arguments = *options, "--listen", f"127.0.0.1:{free_ports()}", *WORKER, "serve"
    launch(*arguments, env=TORCHRUN | {"LOCAL_RANK": "0"}).ready(1)
    assert_refused(run(*arguments, env=TORCHRUN), "in use", "--base-port")


def test_a_flag_beats_a_variable_of_another_name(plan):
    assert started(plan("-n 1", CPULAUNCH_THROUGHPUT_MODE="1")) == "0-7x8"
    assert started(plan("--throughput-mode --strict", CPULAUNCH_NINSTANCES="4")) == "0-3x4 4-7x4"
    assert started(plan("--core-list 1", CPULAUNCH_CORES_LIST="0")) == "1x1"


def test_a_garbled_rank():
    assert_refused(run("true", env=TORCHRUN | {"LOCAL_RANK": "2"}), "LOCAL_RANK=2", "--no-outer-launcher")


def test_a_real_rank_execs_on_its_share_and_an_inner_launcher_does_not_divide_again(two_cpus):
    (worker,) = reports("--", CPULAUNCH, env=TORCHRUN)
    assert (worker["cpus"], worker["threads"], worker["parent"]) == (two_cpus[1:], 1, os.getpid())


def test_an_inner_launcher_keeps_to_its_worker_and_does_not_reread_the_outer_ones_variables(two_cpus):
    workers = reports("--", CPULAUNCH, env={"CPULAUNCH_NINSTANCES": "2"})
    assert sorted(worker["cpus"] for worker in workers) == [[cpu] for cpu in two_cpus]


def test_the_redirect_takes_over_run_cpu_and_no_other_module(two_cpus):
    old = sys.executable, "-m", "torch.backends.xeon.run_cpu", "--ninstances", 2, "--rank", 1, WORKER[-1], "report"
    (worker,) = parse_reports(run("redirect", "--", *old).stdout)
    assert (worker["cpus"], worker["parent"]) == (two_cpus[1:], os.getpid())
    assert run("redirect", "--", sys.executable, "-m", "json.tool", input="[ ]").stdout == "[]\n"
