"""Dumps that were damaged on the way, or packed anew."""

import gzip
import io
import os
import random
import shutil
import tarfile

import pytest

from cpulaunch.errors import LimitError, UsageError
from cpulaunch.host.dump import make_dump, open_dump
from cpulaunch.host.machine import read_machine
from tests.support.machines import files, machine, write
from tests.support.running import assert_refused, run


@pytest.fixture
def dump(tmp_path):
    (tmp_path / "machine").mkdir()
    return make_dump(open_dump(str(write(tmp_path / "machine", files(machine((2, 2)))))))


@pytest.fixture
def read(tmp_path):
    def machine_in(content):
        (tmp_path / "dump").write_bytes(content)
        return read_machine(open_dump(str(tmp_path / "dump")))

    return machine_in


def packed(name, content):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_a_flipped_bit_never_gives_another_machine(dump, read):
    whole, dice = read(dump), random.Random(1)
    places = [index for index, byte in enumerate(dump) if byte]
    refused = 0
    for place in dice.sample(places, 40):
        damaged = bytearray(dump)
        damaged[place] ^= 1 << dice.randrange(8)
        try:
            assert read(damaged) == whole
        except UsageError:
            refused += 1
    assert refused >= 36


def test_an_edited_dump_opens_as_a_bare_tar_too(dump, read):
    assert str(read(gzip.decompress(dump).replace(b"0-7\n", b"0-6\n")).online) == "0-6"


def test_a_cut_archive_is_refused(dump, read):
    bare = gzip.decompress(dump)
    cuts = [bare[:length] for length in range(0, len(bare.rstrip(b"\0")), 512 * 13)]
    for cut in *cuts, gzip.compress(cuts[-1]), dump[:-1], dump[: len(dump) // 2]:
        with pytest.raises(UsageError, match="not a whole"):
            read(cut)


@pytest.mark.parametrize(
    ("kind", "folder"), [("tar", "."), ("tar", "a/b"), ("gztar", "b"), ("bztar", "b"), ("xztar", ".")]
)
def test_a_dump_that_was_packed_anew_is_the_same_machine(dump, read, tmp_path, kind, folder):
    with tarfile.open(fileobj=io.BytesIO(dump)) as archive:
        for member in archive:
            path = tmp_path / "unpacked" / folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    path.with_name("._" + path.name).write_bytes(b"from macOS")
    again = shutil.make_archive(str(tmp_path / "again"), kind, tmp_path / "unpacked", folder)
    assert read_machine(open_dump(again)) == read(dump)


@pytest.mark.parametrize("manifest", [b"[" * 100_000, b"[]", b"{}", b""], ids=range(4))
def test_a_damaged_manifest_is_refused(read, manifest):
    with pytest.raises(UsageError, match="damaged"):
        read(packed("cpulaunch-dump.json", manifest))


def test_what_would_fill_the_memory_is_refused(read):
    with pytest.raises(LimitError, match="in a name"):
        read(packed("a/" * 1000, b""))
    with pytest.raises(UsageError, match="not a whole"):
        read(packed("a/" * 100_000, b""))
    with pytest.raises(UsageError, match="not a whole"):
        read(bytes(1 << 20))


def test_a_device_or_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in "/dev/zero", tmp_path / "pipe":
        assert_refused(run("topology", "--sysroot", path), "neither a file nor a folder")
