"""Topology dumps: the archive that `topology --dump` writes and `--sysroot` reads."""

import io
import json
import lzma
import os
import stat
import tarfile
import zlib
from collections.abc import Iterator

from cpulaunch.errors import LimitError, UsageError
from cpulaunch.host import memory, topology
from cpulaunch.host.archive import Archive
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.machine import HUGE_PAGES, STATUS, read_affinity
from cpulaunch.host.numa import NODE_FOLDER
from cpulaunch.host.sysroot import Sysroot, fields

SCHEMA = 1
MANIFEST = "/cpulaunch-dump.json"

_HINT = "name a folder that holds proc/ and sys/, or an archive from `cpulaunch topology --dump`"
_UNREADABLE = OSError, EOFError, ValueError, RecursionError, MemoryError, tarfile.TarError, zlib.error, lzma.LZMAError
_CPUINFO_KEYS = "processor", "physical id", "core id", "vendor_id", "model name", "flags", "Features"
_CACHE_FILES = "level", "type", "shared_cpu_list", "shared_cpu_map"
_GROUP_FILES = [f"topology/{name}" for name in topology.CORE_FILES + topology.PACKAGE_FILES]
_CPU_FILES = "online", *topology.SPEED_FILES, *_GROUP_FILES
_NODE_FILES = "cpulist", "cpumap", "distance", "meminfo"


def open_dump(path: str) -> Sysroot:
    """Open a folder or a tar archive that holds `proc/` and `sys/`."""
    root = _open_root(path)
    manifest = root.text(MANIFEST)
    if manifest is None:
        return root  # Other tools' dumps have none.
    try:
        schema = json.loads(os.fsencode(manifest))["schema"]
        if schema != SCHEMA:
            raise UsageError(f"{path!r} is a dump of schema {schema!r:.40}, not {SCHEMA}", "upgrade cpulaunch")
    except (ValueError, TypeError, KeyError, RecursionError):
        raise UsageError(f"--sysroot: {MANIFEST[1:]} in {path!r} is damaged", "make the dump again") from None
    return root


def _open_root(path: str) -> Sysroot:
    try:
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            return Sysroot(os.path.abspath(path))
        if not stat.S_ISREG(mode):  # A device may never end, and a pipe may never begin.
            raise UsageError(f"--sysroot: {path!r} is neither a file nor a folder", _HINT)
        return Archive(path)
    except LimitError as error:
        raise LimitError(f"--sysroot: cannot read {path!r}: {error.message}", error.hint) from None
    except _UNREADABLE as error:
        reason = getattr(error, "strerror", None) or "not a whole tar archive (plain, gzip, bzip2 or xz)"
        raise UsageError(f"--sysroot: cannot read {path!r}: {reason}", _HINT) from None


def make_dump(root: Sysroot) -> bytes:
    """Return a gzipped tar of what planning reads. It names no host, serial number, user, mount or cgroup."""
    files = {}
    for path in _sysfs_paths(root):
        text = root.text(path)
        if text is not None:
            files[path] = text
    files.update((path, text.strip()) for path, text in _summaries(root))
    files[MANIFEST] = json.dumps({"schema": SCHEMA})
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path, text in sorted(files.items()):
            content = os.fsencode(text + "\n")
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def _sysfs_paths(root: Sysroot) -> Iterator[str]:
    yield f"{topology.CPU_FOLDER}/online"
    yield topology.ATOM_CPUS
    yield HUGE_PAGES
    for cpu in root.numbered(topology.CPU_FOLDER, "cpu"):
        folder = f"{topology.CPU_FOLDER}/cpu{cpu}"
        for name in _CPU_FILES:
            yield f"{folder}/{name}"
        for index in root.numbered(f"{folder}/cache", "index"):
            for name in _CACHE_FILES:
                yield f"{folder}/cache/index{index}/{name}"
    yield f"{NODE_FOLDER}/has_memory"
    yield f"{NODE_FOLDER}/has_normal_memory"
    for node in root.numbered(NODE_FOLDER, "node"):
        for name in _NODE_FILES:
            yield f"{NODE_FOLDER}/node{node}/{name}"


def _summaries(root: Sysroot) -> Iterator[tuple[str, str]]:
    """Yield anonymous versions of the files that would hold names, with only their limits in them."""
    yield "/proc/cpuinfo", _anonymous_cpuinfo(root)
    nodes = fields(root.text(STATUS)).get("Mems_allowed_list")
    status = {"Cpus_allowed_list": read_affinity(root), "Mems_allowed_list": nodes}
    yield STATUS, "\n".join(f"{name}:\t{value}" for name, value in status.items() if value)
    yield "/proc/self/cgroup", "0::/"
    yield "/proc/self/mountinfo", "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
    cgroups = Cgroups(root)
    yield topology.ISOLATED_CPUS, str(topology.Topology(root).isolated() | cgroups.isolated())
    for name, found in ("cpus", cgroups.cpus()), ("mems", cgroups.mems()):
        if found:
            ids, _ = found
            yield f"/sys/fs/cgroup/cpuset.{name}.effective", str(ids)
    if quota := cgroups.quota():
        cpus, _ = quota
        yield "/sys/fs/cgroup/cpu.max", f"{round(cpus * 1_000_000)} 1000000"
    if cgroups.oom_group():
        yield "/sys/fs/cgroup/memory.oom.group", "1"
    if whole := memory.of_machine(root):
        sizes = {"MemTotal": whole.limit, "MemAvailable": whole.free, "Mapped": whole.mapped}
        yield memory.MEMINFO, "\n".join(f"{name}: {size >> 10} kB" for name, size in sizes.items())
    if limit := memory.with_least_room(memory.of_cgroups(root, cgroups)):
        yield f"/sys/fs/cgroup/memory.{'high' if limit.source.endswith('.high') else 'max'}", str(limit.limit)
        yield "/sys/fs/cgroup/memory.current", str(limit.used)
        yield "/sys/fs/cgroup/memory.stat", f"file_mapped {limit.mapped}"


def _anonymous_cpuinfo(root: Sysroot) -> str:
    blocks = []
    for block in topology.cpuinfo_blocks(root):
        lines = [f"{key}\t: {value}" for key, value in block.items() if key in _CPUINFO_KEYS]
        if lines:
            blocks.append("\n".join(lines))
    return "\n\n".join(blocks)
