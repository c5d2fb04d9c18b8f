"""Workers that do a job and end."""

import os
import re
import subprocess

import pytest

from tests.support.running import PATIENCE, ROOT, WORKER, require, run
from tests.support.worker import LEAVE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]

RECIPES = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "sharing.md").read_text(), re.S)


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


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: re.search("parallel|xargs|$", recipe)[0] or "by rank")
@pytest.mark.peers
def test_the_docs_recipes_process_each_of_200_files_exactly_once(tmp_path, two_cpus, recipe):
    if "parallel" in recipe:
        require("parallel")
    (tmp_path / "inputs").mkdir()
    names = {f"inputs/file {index}'s.txt" for index in range(200)}
    for name in names:
        (tmp_path / name).touch()
    record = (
        "import os, sys\nfor name in sys.argv[1:]:\n    os.write(1, f'{name}\\t{os.sched_getaffinity(0)}\\n'.encode())"
    )
    (tmp_path / "embed.py").write_text(record)
    env = os.environ | {"CPULAUNCH_STRICT": "1", "HOME": str(tmp_path)}
    result = subprocess.run(
        ["bash", "-ec", recipe],
        cwd=tmp_path,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE,
    )
    assert result.returncode == 0, result.stderr
    done, masks = zip(*(line.split("\t") for line in result.stdout.splitlines()), strict=True)
    assert sorted(done) == sorted(names)
    assert set(masks) <= {f"{{{cpu}}}" for cpu in two_cpus}
