"""`--balance requests` without an HAProxy that works."""

import pytest

from tests.support.running import WORKER, assert_refused, free_ports, run, run_json, script

BALANCE = "--backend", "none", "--balance", "requests"


@pytest.mark.parametrize(
    ("program", "cause"),
    [(None, "not on PATH"), ("echo HA-Proxy version 2.2.9", "version 2.2"), ("exit 1", "tells no version")],
)
def test_the_error_says_how_to_install_it_and_so_does_doctor(tmp_path, program, cause):
    if program:
        script(tmp_path / "haproxy", f"#!/bin/sh\n{program}")
    env = {"PATH": str(tmp_path)}
    assert_refused(run(*BALANCE, "--listen", "127.0.0.1:0", *WORKER, env=env), cause, "apt install haproxy", "22.04")
    if not program:
        findings = {finding["code"]: finding for finding in run_json("doctor", "--json", env=env)["findings"]}
        assert "apt install haproxy" in findings["no-haproxy"]["hint"]


@pytest.mark.parametrize(("version", "status"), [("3.2.0-e134140", 2), ("3.2.1", 2), ("3.2.10", 0), ("3.4-dev9", 0)])
def test_the_versions_that_crash_when_a_worker_dies_are_refused(tmp_path, version, status):
    script(tmp_path / "haproxy", f"#!/bin/sh\necho HAProxy version {version}")
    result = run(*BALANCE, "--listen", "127.0.0.1:0", "--dry-run", *WORKER, env={"PATH": str(tmp_path)})
    assert (result.returncode, "3.2.2 or later" in result.stderr) == (status, bool(status))


def test_it_needs_a_port():
    assert_refused(run(*BALANCE, "true"), "--listen")


@pytest.mark.slow
def test_an_haproxy_that_never_starts_fails_the_launch_with_its_words(tmp_path):
    (tmp_path / "sbin").mkdir()
    script(tmp_path / "sbin" / "haproxy", '#!/bin/sh\n[ $1 = -v ] && echo HAProxy version 3.2.2 || echo "no luck" >&2')
    result = run(*BALANCE, "--listen", f"127.0.0.1:{free_ports()}", *WORKER, "serve", env={"PATH": f"{tmp_path}/bin"})
    assert result.returncode == 125
    assert "(no luck), 5 times in a row" in result.stderr
