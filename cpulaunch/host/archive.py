"""A tar archive as a root. It is held in memory, so that no file of it is ever written to disk."""

import os
import posixpath
import tarfile
from collections import defaultdict

from cpulaunch.errors import LimitError
from cpulaunch.host.sysroot import FILE_LIMIT, Sysroot

_SIZE_LIMIT = 256 << 20
_ENTRY_LIMIT = 400_000  # 8,192 CPUs take about 260,000
_NAME_LIMIT = 512
_HEADER_LIMIT = 16 << 10
_MAX_LINKS = 8
_EXTENDED_HEADERS = b"xXgLK"  # pax records, and GNU's long names


def _past(limit: str) -> LimitError:
    return LimitError(f"it is past the limit of {limit}", "name a topology dump")


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """Refuse a huge extended header, which tarfile would read whole. tarfile offers this method to subclasses."""
        if self.size < 0 or (self.type in _EXTENDED_HEADERS and self.size > _HEADER_LIMIT):
            raise tarfile.ReadError("a header has an impossible size")
        member: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        return member


class Archive(Sysroot):
    """A Sysroot read from a tar file. A damaged or cut file raises tarfile's or the compressor's own error."""

    def __init__(self, path: str) -> None:
        super().__init__("")
        self._files: dict[str, bytes] = {}
        self._links: dict[str, str] = {}
        self._folders: dict[str, set[str]] = defaultdict(set)
        self._entries = 0
        _check_before_opening(path)
        size = 0
        with tarfile.open(path, tarinfo=_Member) as archive:
            for member in archive:
                size += member.offset_data - member.offset + member.size
                if size > _SIZE_LIMIT:
                    raise _past("256 MiB unpacked")
                self._add(archive, member)
            _read_to_end(archive, _SIZE_LIMIT - size)
        self._top = self._folder_of_the_dump()

    def _add(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if max(len(member.name), len(member.linkname)) > _NAME_LIMIT:
            raise _past(f"{_NAME_LIMIT} characters in a name")
        name = posixpath.normpath("/" + member.name.lstrip("/"))
        if member.issym() or member.islnk():
            base = posixpath.dirname(name) if member.issym() else "/"
            self._links[name] = posixpath.normpath(posixpath.join(base, member.linkname))
        elif member.isfile():
            content = archive.extractfile(member)
            if content is not None:
                self._files[name] = content.read(FILE_LIMIT + 1)
        self._entries += 1
        while name != "/":
            name, entry = posixpath.split(name)
            if not self._folders[name] and name != "/":
                self._entries += 1  # An archive need not list its folders.
            self._folders[name].add(entry)
        if self._entries > _ENTRY_LIMIT:
            raise _past(f"{_ENTRY_LIMIT:,} files and folders")

    def _folder_of_the_dump(self) -> str:
        """Return the folder that `tar -cf dump.tar dump/` puts around `proc/` and `sys/`, if there is just one."""
        top = ""
        while not self._folders.get(top or "/", set()) & {"proc", "sys"}:
            inner = [f"{top}/{name}" for name in self._folders.get(top or "/", ()) if f"{top}/{name}" in self._folders]
            if len(inner) != 1:
                return ""
            top = inner[0]
        return top

    def _resolved(self, path: str) -> str:
        resolved = self._top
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


def _check_before_opening(path: str) -> None:
    if os.path.getsize(path) > _SIZE_LIMIT:
        raise _past("256 MiB")
    with open(path, "rb") as file:
        if file.read(1) == b"\0":  # lzma would take a file of zeros for millions of empty streams.
            raise tarfile.ReadError("no archive begins so")


def _read_to_end(archive: tarfile.TarFile, room: int) -> None:
    """Read on to the real end, where a compressor checks its sum. tarfile takes a cut or bad header for the end."""
    assert archive.fileobj is not None
    padding = 0
    while chunk := archive.fileobj.read(1 << 20):
        padding += len(chunk)
        if chunk.strip(b"\0"):
            raise tarfile.ReadError("a header is damaged")
        if padding > room:
            raise _past("256 MiB unpacked")
    if padding < tarfile.BLOCKSIZE:  # A tar ends with two empty blocks, and tarfile has read the first.
        raise tarfile.ReadError("the end is missing")
