"""Topology dumps: the archive that `topology --dump` writes and `--sysroot` reads."""

import io
import json
import lzma
import os
import posixpath
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator

from cpulaunch.errors import LimitError, UsageError
from cpulaunch.host import topology
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.machine import STATUS, read_affinity
from cpulaunch.host.numa import NODE_FOLDER
from cpulaunch.host.sysroot import FILE_LIMIT, Sysroot, fields

SCHEMA = 1
MANIFEST = "/cpulaunch-dump.json"

_ARCHIVE_LIMIT = 256 << 20
_MAX_LINKS = 8
_CPUINFO_KEYS = "processor", "physical id", "core id", "vendor_id", "model name", "flags", "Features"
_CACHE_FILES = "level", "type", "shared_cpu_list", "shared_cpu_map"
_GROUP_FILES = [f"topology/{name}" for name in topology.CORE_FILES + topology.PACKAGE_FILES]
_CPU_FILES = "online", *topology.SPEED_FILES, *_GROUP_FILES
_NODE_FILES = "cpulist", "cpumap", "distance", "meminfo"


class _Archive(Sysroot):
    """An archive's files, held in memory so that none is ever written to disk."""

    def __init__(self, path: str) -> None:
        super().__init__("")
        self._files: dict[str, bytes] = {}
        self._links: dict[str, str] = {}
        self._folders: dict[str, set[str]] = defaultdict(set)
        size = 0
        with tarfile.open(path) as archive:
            for member in archive:
                size += tarfile.BLOCKSIZE + member.size
                if size > _ARCHIVE_LIMIT:
                    raise LimitError(f"{path!r} unpacks to more than 256 MiB", "name a topology dump")
                self._add(archive, member)

    def _add(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        name = posixpath.normpath("/" + member.name.lstrip("/"))
        if member.issym() or member.islnk():
            base = posixpath.dirname(name) if member.issym() else "/"
            self._links[name] = posixpath.normpath(posixpath.join(base, member.linkname))
        elif member.isfile():
            content = archive.extractfile(member)
            if content is not None:
                self._files[name] = content.read(FILE_LIMIT + 1)
        while name != "/":
            name, entry = posixpath.split(name)
            self._folders[name].add(entry)

    def _resolved(self, path: str) -> str:
        resolved = ""
        for part in filter(None, path.split("/")):
            resolved += "/" + part
            for _ in range(_MAX_LINKS):
                resolved = self._links.get(resolved, resolved)
        return resolved

    def _bytes(self, path: str) -> bytes:
        content = self._files.get(self._resolved(path))
        if content is None:
            raise FileNotFoundError(path)
        return content

    def names(self, path: str) -> list[str]:
        return list(self._folders.get(self._resolved(path), ()))

    def is_folder(self, path: str) -> bool:
        return self._resolved(path) in self._folders


def open_dump(path: str) -> Sysroot:
    """Open a folder or a tar archive that holds `proc/` and `sys/`."""
    hint = "name a folder that holds proc/ and sys/, or an archive from `cpulaunch topology --dump`"
    try:
        root = Sysroot(os.path.abspath(path)) if os.path.isdir(path) else _Archive(path)
    except (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or "not a whole tar archive"
        raise UsageError(f"--sysroot: cannot read {path!r}: {reason}", hint) from None
    manifest = root.parse(MANIFEST, json.loads)
    if isinstance(manifest, dict) and manifest.get("schema") != SCHEMA:
        raise UsageError(f"{path!r} is a dump of schema {manifest.get('schema')!r}, not {SCHEMA}", "upgrade cpulaunch")
    return root


def make_dump(root: Sysroot) -> bytes:
    """Return a gzipped tar of what planning reads. It names no host, serial number, user, mount or cgroup."""
    files = {}
    for path in _sysfs_paths(root):
        text = root.text(path)
        if text is not None:
            files[path] = text
    files.update(_summaries(root))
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
    """Write the files that would hold names anew, with only their limits in them."""
    yield MANIFEST, json.dumps({"schema": SCHEMA})
    yield "/proc/cpuinfo", _anonymous_cpuinfo(root)
    memory = fields(root.text(STATUS)).get("Mems_allowed_list")
    status = {"Cpus_allowed_list": read_affinity(root), "Mems_allowed_list": memory}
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


def _anonymous_cpuinfo(root: Sysroot) -> str:
    blocks = []
    for block in topology.cpuinfo_blocks(root):
        lines = [f"{key}\t: {value}" for key, value in block.items() if key in _CPUINFO_KEYS]
        if lines:
            blocks.append("\n".join(lines))
    return "\n\n".join(blocks)
