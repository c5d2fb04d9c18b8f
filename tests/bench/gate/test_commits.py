"""`--against-ref` in a fresh repository. Its package is "installed" by copying, so that no index is needed."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from cpulaunch.bench.trial import checkouts
from cpulaunch.errors import UsageError
from tests.support.running import PATIENCE, ROOT, assert_refused, require, run, script, until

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


@pytest.fixture
def without_pip(tmp_path, monkeypatch):
    """Make virtual environments without pip, which takes seconds to install and which the test does not use."""
    (tmp_path / "bin").mkdir()
    code = f'#!/bin/sh\n[ "$2" != venv ] || set -- "$@" --without-pip\nexec {sys.executable} "$@"\n'
    script(tmp_path / "bin/python", code)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")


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


@pytest.mark.usefixtures("without_pip")
def test_a_program_of_the_users_own_venv_is_refused(project):
    server = script(project.parent / "server", f"#!{sys.executable}\n")
    result = run("bench", "-q", "--against-ref", "", "--setup", "true", server, timeout=3 * PATIENCE, **inside(project))
    assert_refused(result, "same packages")


@pytest.mark.usefixtures("without_pip")
def test_and_is_not_found_by_a_shell_either(project):
    (project.parent / "venv/bin").mkdir(parents=True)
    (project.parent / "venv/pyvenv.cfg").touch()
    script(project.parent / "venv/bin/server", "#!/bin/sh\n")
    details = inside(project, PATH=f"{project.parent}/venv/bin:{os.environ['PATH']}")
    result = run("bench", "--against-ref", "", "--setup", "true", "sh", "-c", "server", timeout=3 * PATIENCE, **details)
    assert (result.returncode, "server: not found" in result.stderr) == (125, True)


@pytest.mark.usefixtures("without_pip")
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


def commit(top):
    git(top, "add", "--", ":!work.py")
    git(top, "-c", "user.name=x", "-c", "user.email=x@example.com", "commit", "-m", "x")


def old_tree(project, monkeypatch, ref="HEAD^"):
    monkeypatch.chdir(project)
    return checkouts.Repository(ref).check_out(project.parent / "temporary/old", True, [], None).tree


def global_config(project, monkeypatch, text):
    (project.parent / "gitconfig").write_text(text)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(project.parent / "gitconfig"))


LFS = '[filter "lfs"]\nprocess = git-lfs filter-process\nsmudge = git-lfs smudge -- %f\nrequired = true\n'
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 7\n"


@pytest.mark.parametrize("has_lfs", [False, pytest.param(True, marks=pytest.mark.peers)])
def test_a_git_lfs_pointer_stays_one_and_a_file_that_is_here_is_whole(project, monkeypatch, has_lfs):
    (project / "pointer.bin").write_text(POINTER)
    (project / ".gitattributes").write_text("*.bin filter=lfs -text\n")
    commit(project)
    global_config(project, monkeypatch, LFS)
    if has_lfs:
        require("git-lfs")
        (project / "whole.bin").write_text("weights")
        commit(project)
    before = contents(project)
    files = {path.name: path.read_text() for path in old_tree(project, monkeypatch, "HEAD").glob("*.bin")}
    assert files == {"pointer.bin": POINTER} | ({"whole.bin": "weights"} if has_lfs else {})
    assert contents(project) == before


def test_another_users_checkout_works_if_git_trusts_it_and_else_gits_remedy_is_whole(project, monkeypatch):
    if os.geteuid():  # Only root can give files away, so git is told to take them for another user's.
        monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    else:
        subprocess.run(["chown", "-R", "12345", project], check=True)
    trusted = f"[safe]\ndirectory = {project.parent}/temporary/old/tree\n"
    global_config(project, monkeypatch, trusted)
    with pytest.raises(UsageError, match=f"--add safe.directory '{project}'"):
        old_tree(project, monkeypatch)
    global_config(project, monkeypatch, f"{trusted}directory = {project}\n")
    assert (old_tree(project, monkeypatch) / "src/model/__init__.py").read_text() == "RATE = 90"


@pytest.mark.parametrize("kind", ["--filter=blob:none", "--filter=tree:0", "--sparse", "--shared", "worktree"])
def test_any_checkout_that_can_show_the_old_files_works_and_keeps_its_tags(project, monkeypatch, kind):
    other = project.parent / "other"
    git(project, "tag", "v1", "HEAD^")
    git(project, "config", "uploadpack.allowFilter", "true")
    monkeypatch.delenv("GIT_NO_LAZY_FETCH", raising=False)
    source = project if kind == "--shared" else project.as_uri()
    git(project, *(["worktree", "add"] if kind == "worktree" else ["clone", kind, source]), other)
    monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")  # A new git then keeps no ref in a file of its own.
    tree = old_tree(other, monkeypatch)
    assert (tree / "src/model/__init__.py").read_text() == "RATE = 90"
    assert git(tree, "describe", "--tags", "--dirty") == "v1\n"


def test_the_nightly_template_does_not_let_small_losses_add_up(project):
    step = textwrap.dedent((ROOT / "examples/nightly.yml").read_text().partition("- run: |\n")[2])
    step = step.replace("--setup 'pip install .'", "--rounds 2 --warmup 0").replace("python work.py", "sh work")
    environ = os.environ | {"GITHUB_STEP_SUMMARY": os.devnull}
    (project / ".git/info/exclude").write_text(".passed\nbench.json\n")

    def night(rate):
        (project / "work").write_text(f"echo {rate} requests/s, p95 5")
        commit(project)
        for _ in range(3):  # Other tests may load the machine for a moment.
            status = subprocess.run(["bash", "-ec", step], cwd=project, env=environ, capture_output=True).returncode
            if status != 125:
                break
        return status, (project / ".passed").read_text() == git(project, "rev-parse", "HEAD")

    assert [night(rate) for rate in (100, 91, 83)] == [(0, True), (0, False), (1, False)]
