"""Which of Slurm's processes are ranks."""

import json
import os
import shlex
import subprocess

import pytest

from cpulaunch.planning.outer_launcher import detect
from tests.support.machines import files, machine, write
from tests.support.running import CPULAUNCH, PATIENCE

JOB = {"SLURM_LOCALID": "0", "SLURM_PROCID": "0", "SLURM_NODEID": "0", "SLURM_TASKS_PER_NODE": "4"}
STEP = JOB | {"SLURM_STEP_ID": "0", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}
TERMINAL = STEP | {"SLURM_PTY_PORT": "40000"}


@pytest.mark.parametrize("name", ["SLURM_STEP_ID", "SLURM_STEPID"])
@pytest.mark.parametrize("step", ["-5", "-6", "-4", "-2", "4294967291", "4294967290", "4294967294", "batch"])
@pytest.mark.parametrize("counts", [{}, {"SLURM_STEP_TASKS_PER_NODE": "4"}])
def test_a_special_step_is_no_rank(name, step, counts):
    assert detect(JOB | counts | {name: step}) is None


@pytest.mark.parametrize(
    ("environ", "rank"),
    [
        (STEP, 0),
        (STEP | {"SLURM_STEP_ID": "4294967280"}, 0),
        (TERMINAL, None),
        (TERMINAL | {"SLURM_LOCALID": "1", "SLURM_PROCID": "1"}, 1),
        (TERMINAL | {"SLURM_NODEID": "1", "SLURM_PROCID": "4"}, 0),
        (JOB | {"SLURM_STEP_ID": "-5", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, 1),
    ],
)
def test_only_tasks_are_ranks(environ, rank):
    found = detect(environ)
    assert (found and found.rank) == rank


@pytest.mark.parametrize(
    ("task", "title", "cpus"),
    [
        pytest.param("setsid -w sh -c '\"$@\"; :' shell", "[7.0]", 8, id="typed in the shell of srun --pty"),
        pytest.param("setsid -w", "[7.0]", 2, id="srun --pty cpulaunch"),
        pytest.param("sh -c '\"$@\"; :' script", "[7.1]", 2, id="a step started from that shell"),
        pytest.param("sh -c '\"$@\"; :' script", "[8.batch]", 8, id="a script submitted from that shell"),
    ],
)
def test_the_process_tree_tells_a_shell_from_a_task_that_inherited_its_variables(tmp_path, task, title, cpus):
    daemon = tmp_path / "slurmstepd"
    daemon.symlink_to("/bin/sh")
    plan = shlex.join([str(CPULAUNCH), "--dry-run", "--json", "--sysroot", str(write(tmp_path, files(machine())))])
    command = [daemon, "-c", f"{task} {plan}; :", title]
    output = subprocess.check_output(command, env=os.environ | TERMINAL, timeout=PATIENCE)
    assert len(json.loads(output)["workers"][0]["cpus"]) == cpus
