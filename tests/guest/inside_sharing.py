import os
import signal

from tests.support.running import WORKER

ONE_CORE = "-n", 1, "--ncores-per-instance", 1, "--strict", "--backend", "syscall", "--memory-policy", "none"
TELLS = "sh", "-c", "grep Cpus_allowed_list /proc/self/status; exec sleep 3600"
# Another user, who may still read this Python wherever it is installed.
STRANGER = "setpriv", "--reuid=65534", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
ROUNDS = 20 if os.environ.get("THOROUGH") else 1


def core_of(running):
    return int(running.expect(r"Cpus_allowed_list:\s*(\d+)\n")[0])


def test_eight_launches_at_once_by_two_users_hold_eight_cores(launch):
    launches = []
    for _ in range(ROUNDS):
        for running in launches:
            running.close()
        launches = [launch(*ONE_CORE, *TELLS, before=STRANGER * (index % 2)) for index in range(8)]
        assert sorted(map(core_of, launches)) == list(range(8))
    victim = launches[3]
    victim.signal(signal.SIGKILL)
    victim.finish()
    assert core_of(launch(*ONE_CORE, *TELLS)) == core_of(victim)


def test_two_launches_of_two_workers_stay_within_nodes(launch):
    pair = [launch("-n", 2, "--ncores-per-instance", 2, "--strict", *WORKER, "report", "serve") for _ in range(2)]
    placed = [sorted((one["cpus"], one["memory"]) for one in running.events("report", 2)) for running in pair]
    assert sorted(placed) == [
        [([0, 1], "prefer:0"), ([2, 3], "prefer:0")],
        [([4, 5], "prefer:1"), ([6, 7], "prefer:1")],
    ]


def test_a_worker_that_cannot_be_signalled_is_named_and_holds_up_no_stop(launch):
    """It takes root to give the worker another user."""
    as_nobody = "setpriv", "--reuid=65534", "sh", "-c", 'echo "pid $$"; exec sleep 600 >&- 2>&-'
    running = launch("--supervise", "--grace", 0.1, *as_nobody, before=("setpriv", "--bounding-set=-kill"))
    worker = int(running.expect(r"pid (\d+)")[0])
    running.signal(signal.SIGTERM)
    try:
        assert running.finish() == 125
        assert "give it CAP_KILL" in running.text
    finally:
        os.kill(worker, signal.SIGKILL)
