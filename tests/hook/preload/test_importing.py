"""What is imported ahead of the program, and what a worker notices of that."""

import random
import subprocess
import sys

import numpy
import pytest

from tests.support.running import assert_refused

pytestmark = pytest.mark.slow

COUNTED = "import os\nopen('runs', 'a').write(f'{__name__} {os.environ.get(\"CPULAUNCH_WORKER_RANK\")}\\n')\n"
NAMED = "--preload-module", "other"


def test_listed_libraries_are_imported_once_and_own_code_runs_in_each_worker(project):
    project.program(COUNTED + "import part, other\ntry:\n import flask.missing\nexcept ImportError:\n pass")
    project.install("flask.py")
    project.write("part.py", "import tokenizers\n" + COUNTED)
    assert project.preloaded("--strict") == ["flask", "tokenizers"]
    assert "--preload has imported tokenizers, flask\n" in project.said
    runs = sorted((project.folder / "runs").read_text().splitlines())
    assert runs == [f"{name} {rank}" for name in ("__main__", "part") for rank in (0, 1)]


def test_a_library_that_is_not_listed_has_its_own_state_in_each_worker(project):
    project.install("other.py", "import random, uuid\nID, OWN = uuid.uuid4(), random.Random()\nrandom.seed(0)")
    project.program(
        "import tokenizers, other, random", "own=[other.ID.hex, other.OWN.random()], seeded=random.random()"
    )
    first, second = project.workers("--strict")
    assert len({*first["own"], *second["own"]}) == 4
    assert first["seeded"] == second["seeded"] == random.Random(0).random()


@pytest.mark.parametrize("seed", [0, None])
def test_a_seed_from_a_preloaded_import_holds_and_other_generators_are_renewed(project, seed):
    seeding = f"OWN = random.Random({seed})\nrandom.seed({seed})\nnumpy.random.seed({seed})"
    project.install("other.py", f"import numpy, random\n{seeding}\nDRAW = OWN.random, random.random, numpy.random.rand")
    project.program("import other", "numbers=[draw() for draw in other.DRAW]")
    first, second = (worker["numbers"] for worker in project.workers(*NAMED))
    if seed is None:
        assert len({*first, *second}) == 6
    else:
        assert first == second == [random.Random(0).random()] * 2 + [numpy.random.RandomState(0).rand()]


def test_named_modules_come_first_and_may_be_the_programs_own(project):
    project.write("settings.py", "import os\nos.environ['CHOICE'] = 'a'")
    project.program("import settings, tokenizers, other")
    project.details["env"]["CPULAUNCH_PRELOAD_MODULE"] = "settings other"
    for worker in project.workers(flag=()):
        assert (worker["preloaded"], worker["saw"]) == (["other", "tokenizers"], {"other": "a", "tokenizers": "a"})
    assert "warning" not in project.said


UNFIT = {
    "starts threads": "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
    "starts a process": "os.posix_spawnp('true', ['true'], {})",
    "keeps": "log = open('log', 'a')",
    "reads CPULAUNCH_WORKER_RANK": "RANK = os.getenv('CPULAUNCH_WORKER_RANK')",
    "sets OMP_PLACES": "os.environ['OMP_PLACES'] = 'cores'",
    "fails (OSError: no model)": "raise OSError('no\\nmodel')",
    "fails (ModuleNotFoundError: No module named 'missing')": "import missing",
}


@pytest.mark.parametrize("effect", UNFIT)
def test_after_an_import_that_a_fork_would_break_workers_start_the_ordinary_way(project, effect):
    project.install("other.py", UNFIT[effect])
    project.program("import tokenizers")
    assert project.preloaded(*NAMED) == []
    assert f"since importing other {effect}" in project.said
    assert "leave it out of --preload-module" in project.said
    assert "Traceback" not in project.said


def test_a_template_that_dies_while_it_imports_is_given_up(project):
    project.install("other.py", "os._exit(3)")
    project.program("import tokenizers")
    assert project.preloaded(*NAMED) == []
    assert project.said.count("since its template exited") == 1


@pytest.mark.parametrize("name", ["missing", "missing.part", "main.py", "a,b"])
def test_strict_refuses_a_wrong_name_before_any_worker_whatever_the_restart_policy(project, name):
    project.program("import tokenizers")
    assert_refused(project.run("--strict", "--restart", "always", "-q", "--preload-module", name), name)


TOO_LATE = {
    "os.environ['CHOICE'] = 'a'\nimport tokenizers": "sets CHOICE",
    "os.environ['CHOICE'] = 'a'\nimportlib.import_module('tokenizers')\nos._exit(0)\nimport tokenizers": "sets CHOICE",
    "import tokenizers\nos.environ.update(OMP_NUM_THREADS='7')\nfrom numpy.linalg import norm": "sets OMP_NUM_THREADS",
    "import logging.config as c\nc.dictConfig({'version': 1})\nimport tokenizers": "disables the existing loggers",
    "sys.path.insert(0, 'vendor')\nimport tokenizers": "vendor/tokenizers.py on its path",
    "os.environ.update(UNREAD='a', OMP_NUM_THREADS='1')\nimport numpy, tokenizers\nos.environ['CHOICE'] = 'a'": None,
    "import tokenizers\nos.environ['CHOICE'] = 'a'\nimport numpy, tokenizers": None,
}


@pytest.mark.parametrize("code", TOO_LATE)
def test_each_worker_says_what_comes_too_late_for_an_import(project, code):
    project.install("tokenizers.py", "import logging\nlogging.getLogger('tokenizers.part')")
    project.write("vendor/tokenizers.py", "")
    project.write("main.py", f"import importlib, os, sys\n{code}")
    result = project.run()
    warnings = [line for line in result.stderr.splitlines() if "warning" in line]
    assert (result.returncode, len(warnings)) == (0, 2 if TOO_LATE[code] else 0), result.stderr
    assert all(f"{TOO_LATE[code]} too late" in line for line in warnings)


def test_the_remedy_for_a_variable_works(project):
    project.program("import os\nos.environ['CHOICE'] = 'a'\nimport tokenizers")
    assert [worker["saw"] for worker in project.workers("--env", "CHOICE=a")] == [{"tokenizers": "a"}] * 2
    assert "warning" not in project.said


def test_a_program_that_patches_for_gevent_starts_the_ordinary_way(project):
    project.install("gevent/__init__.py", "monkey = None")
    project.program("from gevent import monkey\nimport tokenizers")
    assert project.preloaded() == []
    assert "imports gevent.monkey" in project.said


def test_a_file_named_like_a_standard_module_or_a_listed_library_still_wins(project):
    project.write("flask.py", "OURS = True")
    project.program("import tokenizers, flask\nflask.OURS")
    assert project.preloaded("--strict") == ["tokenizers"]
    project.write("ast.py", "")
    assert project.preloaded() == []
    assert "ast.py has the name" in project.said


def test_a_launch_without_the_flag_loads_no_code_of_a_template_in_the_launcher_or_a_worker():
    python = sys.executable, "-X", "importtime"
    command = [*python, "-m", "cpulaunch", "-n", "2", "--", *python, "-c", "import random, socket"]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())
    assert "_cpulaunch_hook.start" in loaded
    assert not {"cpulaunch.hook.preload", "_cpulaunch_hook.preload"} & loaded


def test_a_listed_library_that_only_a_function_imports_is_named_and_can_be_added(project):
    project.program("def load():\n import tokenizers\nload()")
    assert project.preloaded() == []
    assert "and not tokenizers, which the program imports only inside functions; --preload-module" in project.said
    assert project.preloaded("--preload-module", "tokenizers") == ["tokenizers"]
