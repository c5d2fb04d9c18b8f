"""Workers that do a job and end."""

import os
import re
import subprocess

import pytest

from tests.support.running import PATIENCE, ROOT, WORKER, run
from tests.support.worker import LEAVE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]

[RECIPE] = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "batch.md").read_text(), re.S)
# Prints each file with its CPUs.
EMBED = """
import os, sys
for name in sys.argv[1:]:
    os.write(1, f"{name}\\t{os.sched_getaffinity(0)}\\n".encode())
"""


def test_keep_going_lets_the_others_finish_and_exits_with_the_first_failure(launch):
    running = launch("-n", 3, "--keep-going", *WORKER, "serve", "exit=141@0", "exit=3@2")
    workers = running.ready(3)
    for count, rank in enumerate((2, 0), 1):
        os.kill(workers[rank]["pid"], LEAVE)
        running.expect("the others go on", count)
    os.kill(workers[1]["pid"], LEAVE)
    assert (running.finish(), running.events("signal", 0)) == (3, [])
    assert running.text.endswith("the workers that failed: 2 (status 3), 0 (status 141)\n")


def test_keep_going_gives_up_on_a_worker_only_after_its_restarts():
    result = run("-n", 2, "--keep-going", "--restart", "on-failure", "--max-restarts", 1, *WORKER, "report", "exit=5@1")
    assert (result.returncode, result.stdout.count('"rank": 1'), result.stdout.count('"rank": 0')) == (5, 2, 1)


def make_inputs(folder, count):
    (folder / "embed.py").write_text(EMBED)
    (folder / "inputs").mkdir()
    names = sorted(f"inputs/file {index}'s.txt" for index in range(count))
    for name in names:
        (folder / name).touch()
    return names


def follow(recipe, folder):
    return subprocess.run(
        ["bash", "-ec", recipe],
        cwd=folder,
        env=os.environ | {"CPULAUNCH_STRICT": "1", "HOME": str(folder)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE,
    )


def processed(result, cpus):
    rows = [line.split("\t") for line in result.stdout.splitlines()]
    assert {mask for _, mask in rows} <= {f"{{{cpu}}}" for cpu in cpus}
    return sorted(name for name, _ in rows)


@pytest.mark.peers
def test_the_docs_recipe_processes_each_of_200_files_exactly_once(tmp_path, two_cpus):
    names = make_inputs(tmp_path, 200)
    result = follow(RECIPE, tmp_path)
    assert (result.returncode, processed(result, two_cpus)) == (0, names), result.stderr
