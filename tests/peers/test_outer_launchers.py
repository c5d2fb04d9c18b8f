"""Real torchrun and mpirun, on loopback."""

import os

import pytest

from tests.support.running import free_ports, reports, require

pytestmark = pytest.mark.peers


def assert_divided(workers, cpus):
    assert sorted((worker["cpus"][:1], worker["threads"]) for worker in workers) == [([cpu], 1) for cpu in cpus]
    assert all(len(worker["cpus"]) == 1 for worker in workers)


def test_torchrun(two_cpus):
    address = "--master-addr", "127.0.0.1", "--master-port", free_ports()
    assert_divided(reports(before=("torchrun", "--nproc-per-node", 2, *address, "--no-python")), two_cpus)


@pytest.mark.parametrize("binding", ["core", "none"])
def test_mpirun(two_cpus, binding):
    root = ["--allow-run-as-root"] * (os.geteuid() == 0)
    loopback = "--mca", "oob_tcp_if_include", "lo", "--mca", "plm", "isolated"
    workers = reports(before=(require("mpirun"), *root, *loopback, "-np", 2, "--bind-to", binding))
    assert_divided(workers, two_cpus)
    assert [worker["rank"] for worker in workers] == [0, 1]
