"""--mirror's copies, on two CPUs that pass for two nodes."""

import contextlib
import fcntl
import mmap
import os
import random
import signal
import sqlite3
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from cpulaunch.jobs import mirroring
from tests.support import mapping
from tests.support.running import PATIENCE, ROOT, UNPRIVILEGED, assert_refused, parse_reports, run, until, words

TWO_NODES = ROOT / "tests" / "support" / "two_nodes.py"
WORKER = "--", sys.executable, mapping.__file__
SIZE = 4 << 20


def weights(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = random.Random(seed).randbytes(SIZE)
    path.with_suffix(".new").write_bytes(data)
    path.with_suffix(".new").replace(path)
    return zlib.crc32(data)


class Place:
    def __init__(self, folder, launch):
        self.folder, self.model, self.cache = folder, folder / "model", folder / "cache" / "cpulaunch" / "mirror"
        self.env = {"XDG_CACHE_HOME": str(folder / "cache"), "PWD": str(folder)}
        self.sum = weights(self.model)
        self._launch = launch

    def run(self, *arguments, before=()):
        command = words([*before, *UNPRIVILEGED, sys.executable, TWO_NODES, *arguments])
        details = {"capture_output": True, "text": True, "timeout": PATIENCE}
        return subprocess.run(command, env=os.environ | self.env, cwd=self.folder, **details)

    def launch(self, *options, file="model"):
        arguments = TWO_NODES, "-n", 2, "--ready-after", 0.5, "--mirror", file, *options, *WORKER, file
        return self._launch(*arguments, program=sys.executable, env=self.env | {"STAY": "1"}, cwd=self.env["PWD"])

    def copies(self):
        return sorted(self.cache.glob("node*/*"))

    def check(self, workers, expected):
        assert [worker["sums"] for worker in workers] == [[expected]] * 2
        until(lambda: len(self.copies()) == 2, "the other copies to be removed")
        assert [list(worker["files"]) for worker in workers] == [[str(copy)] for copy in self.copies()]


@pytest.fixture
def place(tmp_path, launch, two_cpus):
    return Place(tmp_path, launch)


def test_each_node_gets_one_private_copy_whatever_link_leads_to_the_file(place):
    (place.folder / "hub" / "snapshot").mkdir(parents=True)
    for name, target in ("weights", "../../model"), ("again", "weights"), ("loop", ".."), ("broken", "nowhere"):
        (place.folder / "hub" / "snapshot" / name).symlink_to(target)
    (place.folder / "hub" / "config").write_text("small")
    with contextlib.closing(sqlite3.connect(place.folder / "hub" / "index")) as database:
        database.execute(f"create table vectors as select zeroblob({SIZE})")
    stamps = []
    for copying in 2, 0:
        result = place.run("-n", 2, "--strict", "--mirror", "hub", *WORKER, "model")
        assert (result.returncode, result.stderr.count("copying")) == (0, copying), result.stderr
        place.check(parse_reports(result.stdout), place.sum)
        stamps.append([copy.stat().st_ctime_ns for copy in place.copies()])
    assert stamps[0] == stamps[1]
    assert {path.stat().st_mode & 0o077 for path in (place.cache, *place.cache.rglob("*"))} == {0}


def test_one_node_makes_no_copy_and_changes_nothing(place):
    def variables(*options):
        return run("--rank", 0, "-n", 2, *options, "--", "env", env=place.env).stdout

    if len(list(Path("/sys/devices/system/node").glob("node*"))) < 2:
        assert variables("--mirror", place.model) == variables()
        assert not place.cache.exists()
    assert_refused(run("--mirror", place.folder / "missing", "true"), "cannot find")
    assert_refused(run("--mirror", "/dev/null", "true"), "neither a file nor a folder")


def test_a_mapping_that_can_write_gets_the_file_itself(place):
    code = "import mmap; f = open('model', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[:3] = b'new'; m.flush()"
    assert place.run("-n", 2, "--rank", 1, "--mirror", "model", "--", sys.executable, "-c", code).returncode == 0
    assert place.model.read_bytes()[:3] == b"new"
    assert [(copy.parent.name, zlib.crc32(copy.read_bytes())) for copy in place.copies()] == [("node1", place.sum)]


def test_a_copy_that_differs_under_the_same_times_is_made_anew(place):
    place.run("-n", 2, "--mirror", "model", "true")
    place.copies()[1].chmod(0o600)
    with place.copies()[1].open("r+b") as file, mmap.mmap(file.fileno(), 0) as copy:
        copy[-1] ^= 1
    place.check(parse_reports(place.run("-n", 2, "--mirror", "model", *WORKER, "model").stdout), place.sum)


@pytest.mark.slow
def test_a_reload_renews_the_copies_and_a_restart_never_gets_old_weights(place):
    running = place.launch("--restart", "always")
    place.check(running.ready(2), place.sum)
    running.status("--wait", PATIENCE).check_returncode()
    second = weights(place.model, seed=1)
    result = running.reload()
    assert (result.returncode, result.stderr.count("copying")) == (0, 2), result.stderr
    place.check(running.ready(4), second)

    third = weights(place.model, seed=2)
    os.kill(running.ready(4)[0]["pid"], signal.SIGKILL)
    restarted = running.ready(5)[0]
    assert (restarted["sums"], list(restarted["files"])) == ([third], [str(place.model)])
    running.expect("no copy of 'model' as it is now")

    place.model.unlink()
    before = running.ready(5)
    assert_refused(running.reload(), "cannot find")
    assert (running.status("--wait", PATIENCE).returncode, running.ready(5)) == (0, before)


@pytest.mark.slow
def test_a_reload_follows_the_link_to_a_new_release(place):
    sums = [weights(place.folder / release / "model", seed) for seed, release in enumerate("ab")]
    current = place.folder / "current"
    current.symlink_to("a")
    place.env["PWD"] = str(current)
    running = place.launch()
    running.status("--wait", PATIENCE).check_returncode()
    current.unlink()
    current.symlink_to("b")
    (place.folder / "b" / "broken").touch()
    assert running.reload().returncode == 125
    place.check(running.ready(2), sums[0])
    (place.folder / "b" / "broken").unlink()
    running.reload().check_returncode()
    place.check(running.ready(4), sums[1])
    with (current / "model").open("ab") as file:
        file.write(b"more")
    running.expect("was written to")


@pytest.mark.slow
def test_copies_stay_while_a_launch_uses_them(place):
    running = place.launch()
    running.ready(2)
    in_use = place.copies()
    for seed in 1, 2:
        weights(place.folder / "other", seed)
        place.run("-n", 2, "--mirror", "other", "true").check_returncode()
        assert (len(place.copies()), set(in_use) < set(place.copies())) == (4, True)
    running.signal(signal.SIGTERM)
    running.finish()
    weights(place.folder / "other", 3)
    place.run("-n", 2, "--mirror", "other", "true").check_returncode()
    assert [copy.name for copy in place.copies()] == [mirroring.copy_name((place.folder / "other").stat())] * 2


@pytest.mark.slow
def test_a_scale_copies_for_the_nodes_that_it_adds(place):
    running = place.launch("-n", 1)
    running.expect("no copy for worker 0")
    assert list(running.ready(1)[0]["files"]) == [str(place.model)]
    running.status("--wait", PATIENCE).check_returncode()
    running.scale(2).check_returncode()
    place.check(running.ready(3), place.sum)


@pytest.mark.parametrize("is_writing", [False, True])
def test_a_stop_while_it_copies_starts_no_worker_and_leaves_nothing(place, is_writing):
    place.cache.mkdir(parents=True)
    with (place.cache / "lock").open("w") as lock:
        if is_writing:
            os.truncate(place.model, 256 << 20)
        else:
            fcntl.flock(lock, fcntl.LOCK_EX)
        running = place.launch()
        running.expect("copying|waiting for another launch")
        until(lambda: not is_writing or place.copies())
        running.signal(signal.SIGTERM)
        assert running.finish() == 128 + signal.SIGTERM
    assert "ready" not in running.text
    assert all(copy.stat().st_size == 256 << 20 for copy in place.copies())


def test_a_file_that_changes_while_it_is_copied_gets_no_copy(place):
    place.cache.mkdir(parents=True)
    with (place.cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        running = place.launch()
        running.expect("waiting for another launch")
        place.model.write_bytes(b"new")
    running.expect("no copy of 'model'")
    assert ([worker["sums"] for worker in running.ready(2)], place.copies()) == ([[zlib.crc32(b"new")]] * 2, [])


@pytest.mark.peers
@pytest.mark.parametrize("allocator", ["tcmalloc", "jemalloc"])
def test_beside_an_allocator(place, allocator):
    result = place.run("-n", 2, "--mirror", "model", "--memory-allocator", allocator, *WORKER, "model")
    place.check(parse_reports(result.stdout), place.sum)


def test_too_little_memory_is_refused_with_the_figures(place):
    os.truncate(place.model, 1 << 42)
    result = place.run("-q", "-n", 2, "--mirror", "model", *WORKER, "model")
    assert_refused(result, "needs 8,388,608 MiB of memory", "are in use", status=125)
    assert place.copies() == []


def test_a_write_that_fails_leaves_no_part_of_a_copy(place):
    result = place.run("-q", "-n", 2, "--mirror", "model", "true", before=("prlimit", "--fsize=2000000"))
    assert_refused(result, "File too large", "XDG_CACHE_HOME", status=125)
    assert place.copies() == []


def test_what_cannot_be_mirrored_is_named(place):
    (place.folder / "empty").mkdir()
    assert_refused(place.run("-n", 2, "--strict", "--mirror", "empty", "true"), "holds no file of 4 MiB")
    assert_refused(place.run("-n", 2, "--strict", "--mirror", "model", "--", "/sbin/ldconfig", "-V"), "statically")
    assert_refused(place.run("-n", 2, "--mirror", "/usr", "true"), "over 10,000 entries")
    place.env["XDG_CACHE_HOME"] = str(place.model)
    assert_refused(place.run("-q", "-n", 2, "--mirror", "model", "true"), "cannot keep copies", status=125)


def test_a_folder_that_holds_the_cache_is_not_copied_again(place):
    place.env["CPULAUNCH_MIRROR"] = f"'{place.folder}' model"
    for _ in range(2):
        place.check(parse_reports(place.run("-n", 2, *WORKER, "model").stdout), place.sum)


def test_an_old_copy_is_removed_where_an_exclusive_lock_needs_a_writable_file(place):
    (place.folder / "sitecustomize.py").write_text(
        """
import errno, fcntl, os
def flock_on_nfs(file, operation, flock=fcntl.flock):
    unfit = {fcntl.LOCK_EX: os.O_RDONLY, fcntl.LOCK_SH: os.O_WRONLY}.get(operation & ~fcntl.LOCK_NB)
    if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == unfit:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    flock(file, operation)
fcntl.flock = flock_on_nfs"""
    )
    place.env["PYTHONPATH"] = str(place.folder)
    for seed in 1, 2:
        expected = weights(place.model, seed)
        result = place.run("-n", 2, "--mirror", "model", *WORKER, "model")
        assert result.returncode == 0, result.stderr
        place.check(parse_reports(result.stdout), expected)
