"""examples/Dockerfile under Debian's Docker engine, with its real default seccomp profile."""

import contextlib
import os
import shutil
import subprocess
import tarfile
import time
from pathlib import Path

import psutil
import pytest

from tests.guest import base_image, native_checks
from tests.peers import native
from tests.support.load import answering_pids, get
from tests.support.running import ROOT, Launch, thread_masks, until

FILES = Path(os.environ.get("DOCKER_FILES", ""))
PATH = f"{FILES}/docker/usr/bin:{FILES}/docker/usr/sbin:/usr/sbin:/usr/bin"
CONTAINERD = Path("/run/containerd/containerd.sock")
ENV = os.environ | {"PATH": PATH, "DOCKER_BUILDKIT": "0"}


def docker(*arguments):
    result = subprocess.run(["docker", *arguments], env=ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return (result.stdout + result.stderr).strip()


def eventually(condition, what):
    """Ask once a second. All CPUs share one emulator thread, so each question slows down what it waits for."""
    until(lambda: condition() or time.sleep(1), what)


def import_base(folder):
    """Unpack the files into the layer of an empty image. Docker would take most of a minute to hash them."""
    with tarfile.open(folder / "empty.tar", "w") as archive:
        archive.add(FILES / "base" / "tmp", "tmp")
    docker("import", *(f"--change=ENV {setting}" for setting in base_image.SETTINGS), folder / "empty.tar", "base")
    layer = docker("image", "inspect", "--format={{.GraphDriver.Data.UpperDir}}", "base")
    subprocess.run(["tar", "--record-size=1M", "-C", layer, "-xf", FILES / "base.tar"], check=True)


@pytest.fixture(scope="module", autouse=True)
def image(tmp_path_factory):
    command = ["dockerd", "-s", "overlay2", "--data-root=/run/docker-data", "--bridge=none", "--iptables=false"]
    quietly = {"env": ENV, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # The engine would start containerd itself, but gives it too little time on a busy host.
    containerd = subprocess.Popen(["containerd", "--root=/run/containerd-data"], **quietly)
    eventually(CONTAINERD.exists, "containerd")
    engine = subprocess.Popen([*command, f"--containerd={CONTAINERD}"], **quietly)
    eventually(lambda: subprocess.run(["docker", "version"], **quietly).returncode == 0, "the engine")
    import_base(tmp_path_factory.mktemp("base"))
    context = tmp_path_factory.mktemp("context")
    for name in "cpulaunch", "examples":
        shutil.copytree(ROOT / name, context / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, context)
    dockerfile = context / "examples" / "Dockerfile"
    docker("build", "--network=none", "--build-arg=BASE_IMAGE=base", "--tag=example", "--file", dockerfile, context)
    yield
    engine.terminate()
    containerd.terminate()


@contextlib.contextmanager
def container(*options, count="2", command=(), status="0"):
    """Run the image until both workers serve, and yield its name and each worker's mask, threads and memory."""
    loopback = "--network=host", "--env=CPULAUNCH_LISTEN=127.0.0.1:8000", "--env=CPULAUNCH_METRICS=127.0.0.1:9100"
    options += (f"--env=CPULAUNCH_NINSTANCES={count}",) if count else ()
    options += ("--env=CPULAUNCH_READY_TIMEOUT=240",)
    name = docker("run", "--detach", *loopback, *options, "example", *command).split()[0]
    try:
        with contextlib.closing(Launch(("logs", "--follow", name), program="docker", env=ENV)) as logs:
            assert logs.expect(r"(\w+) workers? serves? on") == ["2"], logs.text
        answering_pids(8000, 2)
        launcher = psutil.Process(int(docker("inspect", "--format={{.State.Pid}}", name)))
        assert launcher.uids().effective != 0
        workers = (one for one in launcher.children() if "CPULAUNCH_WORKER_RANK" in one.environ())
        yield name, sorted(workers, key=lambda one: one.pid)
        docker("stop", name)
        assert docker("inspect", "--format={{.State.ExitCode}}", name) == status
    finally:
        docker("rm", "--force", name)


def placed(workers):
    def policy(worker):
        return Path(f"/proc/{worker.pid}/numa_maps").read_text().split()[1]

    return [(*thread_masks(one.pid), one.environ()["OMP_NUM_THREADS"], policy(one)) for one in workers]


def test_the_count_that_memory_allows_a_cpuset_without_sys_nice_and_then_docker_update():
    # The limit is sized for workers that have answered no request.
    options = "--cpuset-cpus=2-5,10-13", "--memory=108m", "--no-healthcheck", "--env=CPULAUNCH_REQUEST="
    with container(*options, count=None) as (name, workers):
        assert "auto: 2 workers, bounded by memory" in docker("logs", name)
        cgroup = Path(f"/proc/{workers[0].pid}/cgroup").read_text().strip().partition("::")[2]
        assert "oom_kill 0" in Path(f"/sys/fs/cgroup{cgroup}/memory.events").read_text().splitlines()
        assert placed(workers) == [((2, 3), "2", "default"), ((4, 5), "2", "default")]
        assert "--cap-add SYS_NICE" in docker("logs", name)
        docker("update", "--cpuset-cpus=0-3", name)
        eventually(lambda: [thread_masks(worker.pid) for worker in workers] == [{(0, 1)}, {(2, 3)}], "the new masks")


def test_a_cpuset_with_sys_nice_and_the_balancer_on_a_read_only_root():
    options = "--cpuset-cpus=4-7,12-15", "--cap-add=SYS_NICE", "--read-only", "--env=CPULAUNCH_BALANCE=requests"
    with container(*options, "--no-healthcheck") as (name, workers):
        assert placed(workers) == [((4, 5), "2", "prefer:1"), ((6, 7), "2", "prefer:1")]
        assert b"cpulaunch_queued_requests 0" in get(9100, "/metrics")
        assert "4-5" in docker("exec", name, "cpulaunch", "scale", "2")


@pytest.mark.thorough
def test_a_quota_a_healthy_container_and_a_reload():
    with container("--cpus=4", "--health-timeout=60s") as (name, workers):
        assert [(len(mask), threads) for mask, threads, _ in placed(workers)] == [(8, "2"), (8, "2")]
        eventually(lambda: docker("inspect", "--format={{.State.Health.Status}}", name) == "healthy", "a verdict")
        assert b"cpulaunch_ready 1" in get(9100, "/metrics")
        docker("exec", name, "cpulaunch", "reload")
        assert not any(worker.is_running() for worker in workers)


@pytest.mark.thorough
def test_docker_stop_is_clean_behind_a_shell_that_forwards_no_signal():
    """The shells end of TERM, which gives 143. The status would be 137 if anything had needed KILL."""
    wrapper = "sh", "-c", "python3 serve.py; exit $?"
    with container("--cpuset-cpus=0-1", "--no-healthcheck", command=wrapper, status="143") as (_, workers):
        assert [(one.name(), len(one.children())) for one in workers] == [("sh", 1), ("sh", 1)]


@pytest.mark.parametrize(("limit", "hidden"), native_checks.cases(in_ci="cpuset"))
def test_native_programs_on_onnx_runtime(limit, hidden):
    """The image's user is not root, and its library comes from the first stage."""
    not_a_server = [f"--env=CPULAUNCH_{name}=" for name in ("LISTEN", "RESTART", "HEALTH", "REQUEST", "METRICS")]
    cpus = {"cpuset": "--cpuset-cpus=4-7", "quota": "--cpus=4"}[limit]
    options = "--rm", "--network=none", "--no-healthcheck", "--cap-drop=ALL", "--read-only", cpus, *not_a_server
    mount = f"--volume={os.environ['NATIVE_ONNX']}:/native:ro"
    launch = native_checks.options(hidden)
    command = native.both_onnx_programs("/native")
    output = docker("run", *options, mount, "--entrypoint=cpulaunch", "example", *launch, "--", *command)
    native_checks.CHECKS[limit](output, hidden)
