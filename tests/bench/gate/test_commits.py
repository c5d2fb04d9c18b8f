"""`--against-ref` in a fresh repository. Its package is "installed" by copying, so that no index is needed."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.running import PATIENCE, assert_refused, require, run, script, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]

METRIC = "--metric", r"rate (\d+)", "--max-regression", 10
INSTALL = 'mkdir build && cp -r src/model "$(python -c "import site; print(site.getsitepackages()[0])")"'


@pytest.fixture
def project(tmp_path):
    """The first commit has a rate of 90, and the second of 60. The script is not tracked."""
    top = tmp_path / "my project"
    (top / "src/model").mkdir(parents=True)
    (tmp_path / "temporary").mkdir()
    (top / "pyproject.toml").write_text("[project]\nname = 'Model'\n")
    git(top, "init")
    for rate in 90, 60:
        (top / "src/model/__init__.py").write_text(f"RATE = {rate}")
        git(top, "add", ".")
        git(top, "-c", "user.name=x", "-c", "user.email=x@example.com", "commit", "-m", "x")
    (top / "work.py").write_text("import model; print('rate', model.RATE)")
    return top


def git(top, *words):
    return subprocess.run([require("git"), *words], cwd=top, check=True, capture_output=True, text=True).stdout


def inside(project, **env):
    return {"cwd": project, "env": {"TMPDIR": str(project.parent / "temporary"), **env}}


def contents(project):
    return {path: path.is_file() and path.read_bytes() for path in project.rglob("*")}


def rates(document):
    return {arm["name"]: arm["samples"][0]["value"] for arm in document["arms"]}


def test_each_version_runs_its_own_installed_code_and_nothing_is_left(bench, project):
    (project / "src/model/__init__.py").write_text("RATE = 30")
    before = contents(project)
    options = "--against-ref", "HEAD~1", "--setup", INSTALL
    document, shown = bench(*METRIC, *options, project / "work.py", status=1, timeout=3 * PATIENCE, **inside(project))
    assert (rates(document), "same installed" in shown) == ({"pinned (old)": 90, "pinned": 30}, False)
    assert (contents(project), os.listdir(project.parent / "temporary")) == (before, [])
    assert [document["commit"], document["against"]["commit"]] == git(project, "rev-list", "HEAD").split()


def test_a_path_into_the_checkout_follows_each_version_in_a_shallow_clone_too(bench, project):
    clone = project.parent / "clone"
    git(project, "clone", "--depth", "2", project.as_uri(), clone)
    details = inside(clone, PYTHONPATH=str(clone / "src"))
    document, _ = bench(
        *METRIC, "--against-ref", "HEAD^", "python", "-c", (project / "work.py").read_text(), status=1, **details
    )
    assert rates(document) == {"pinned (old)": 90, "pinned": 60}
    assert_refused(run("bench", "--against-ref", "HEAD~2", "true", cwd=clone), "fetch-depth")


@pytest.mark.parametrize(
    "words",
    [["--env", "PYTHONPATH=TOP/src", "python", "work.py"], ["sh", "-c", "PYTHONPATH='TOP/src' python $0", "work.py"]],
)
def test_and_so_does_one_in_a_variable_or_inside_a_word(bench, project, words):
    words = [word.replace("TOP", str(project)) for word in words]
    document, _ = bench(*METRIC, "--against-ref", "HEAD^", *words, status=1, **inside(project))
    assert rates(document) == {"pinned (old)": 90, "pinned": 60}


def test_a_new_module_that_is_not_tracked_yet_stays_out_of_the_old_version(bench, project):
    (project / "model.py").write_text("RATE = 30")
    document, _ = bench(*METRIC, "--against-ref", "HEAD", "work.py", status=1, **inside(project, PYTHONPATH="src"))
    assert rates(document) == {"pinned (old)": 60, "pinned": 30}


@pytest.mark.parametrize("ref", ["", "HEAD~2"])
def test_a_first_night_passes_and_says_so(bench, project, ref):
    _, shown = bench(*METRIC, "--against-ref", ref, "work.py", **inside(project, PYTHONPATH="src"))
    assert "passed: this is the first run" in shown


@pytest.mark.parametrize("is_editable", [False, True])
def test_two_versions_that_would_import_one_install_are_noticed(bench, project, is_editable):
    site, name = project.parent / "site", "other" if is_editable else "model"
    (project / "pyproject.toml").write_text(f"[project]\nname = '{name}'\n")
    files = {"x-1.dist-info/METADATA": f"Name: {name}", "x-1.dist-info/RECORD": "x.pth,,", "x.pth": str(site)}
    for path, text in (files | {"model/__init__.py": "RATE = 9"}).items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)
    details = inside(project, PYTHONPATH=str(site))
    assert "same installed model" in bench(*METRIC, "--against", "python work.py", "python", "work.py", **details)[1]
    assert_refused(run("bench", "-q", "--against-ref", "HEAD", "python", "work.py", **details), "same installed model")
    (project / "src/work.py").write_text((project / "work.py").read_text())
    for gate in ["--against", "python work.py"], ["--against-ref", "HEAD"]:
        assert "same installed" not in bench(*METRIC, *gate, "python", "src/work.py", **details)[1]


def test_a_program_of_the_users_own_venv_is_refused(project):
    server = script(project.parent / "server", f"#!{sys.executable}\n")
    result = run("bench", "-q", "--against-ref", "", "--setup", "true", server, timeout=3 * PATIENCE, **inside(project))
    assert_refused(result, "same packages")


def test_and_is_not_found_by_a_shell_either(project):
    (project.parent / "venv/bin").mkdir(parents=True)
    (project.parent / "venv/pyvenv.cfg").touch()
    script(project.parent / "venv/bin/server", "#!/bin/sh\n")
    details = inside(project, PATH=f"{project.parent}/venv/bin:{os.environ['PATH']}")
    result = run("bench", "--against-ref", "", "--setup", "true", "sh", "-c", "server", timeout=3 * PATIENCE, **details)
    assert (result.returncode, "server: not found" in result.stderr) == (125, True)


def test_a_setup_that_fails_is_shown_and_leaves_nothing(project):
    result = run("bench", "--against-ref", "HEAD", "--setup", "echo boom; exit 3", "true", **inside(project))
    assert (result.returncode, "| boom" in result.stderr, os.listdir(project.parent / "temporary")) == (125, True, [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nor_does_a_signal(launch, project, number):
    running = launch(
        "bench", "--against-ref", "HEAD", "sh", "-c", f"touch '{project}/up'; sleep 600", **inside(project)
    )
    until((project / "up").exists)
    running.signal(number)
    running.finish()
    until(lambda: not os.listdir(project.parent / "temporary"), "the work trees and the trial's files to go")


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (["--against-ref", "mian"], "no commit 'mian'"),
        (["--against-ref", "--output=x"], "no commit"),
        (["--setup", "true"], "--against-ref"),
        (["--against-ref", "HEAD", "--against", "true"], "conflicts"),
    ],
)
def test_bad_input_is_refused(project, arguments, fragment):
    assert_refused(run("bench", *arguments, "true", cwd=project), fragment)


def test_outside_a_repository(tmp_path):
    assert_refused(run("bench", "--against-ref", "HEAD", "true", cwd=tmp_path), "inside the project")
