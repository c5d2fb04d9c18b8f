"""The cache of weights never serves old content, and keeps nothing half-written."""

import os
import signal

import numpy
import pytest

from tests.peers.test_weights import LOAD, PROGRAM, Site, sharing, shown
from tests.peers.weighty import write_model
from tests.support.running import until

pytestmark = pytest.mark.peers


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.mark.parametrize("name", ["data", "model.onnx"])
def test_a_change_through_an_open_mapping_is_noticed(site, name):
    """Only the first write to a page sets the file's times. The clock is put ahead, so that the file looks settled."""
    write_model(site.model, external=name == "data")
    code = f"import time; now = time.time_ns; time.time_ns = lambda: now() + 10**10; {LOAD}"
    weights = numpy.memmap(site.folder / name, numpy.uint8, "r+", offset=4096, shape=1 << 20)
    weights[:] = weights.copy()
    before = site.shared(code)
    weights[:] = 0
    assert shown(before) != shown(site.shared(code)) == site.ordinary()


def test_a_change_through_a_mapping_during_the_packing_stores_nothing(site):
    write_model(site.model, external=True)
    code = f"""
import shutil
weights = numpy.memmap('data', numpy.uint8, 'r+')
weights[:] = weights.copy()
usage = shutil.disk_usage
shutil.disk_usage = lambda folder: weights[:4096].fill(0) or usage(folder)
{LOAD}"""
    site.shared(code)
    site.assert_one_warning("changed while it was read")
    assert site.entries() == []


@pytest.mark.parametrize(
    ("options", "victim"), [([], "launch"), (["--supervise"], "launch"), (["--supervise"], "worker")]
)
def test_a_kill_during_the_packing_leaves_no_files(site, launch, options, victim):
    code = f"import time; os.fsync = lambda _: print('packs in', os.getpid(), flush=True) or time.sleep(600); {LOAD}"
    running = launch(*sharing(site.cache), *options, "--", *PROGRAM, code, cwd=site.folder)
    worker = int(running.expect(r"packs in (\d+)\n")[0])
    assert site.entries()
    os.kill(worker if victim == "worker" else running.pid, signal.SIGKILL)
    until(lambda: not site.entries())
