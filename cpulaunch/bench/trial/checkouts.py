"""`--against-ref`: a work tree and a virtual environment for each version, outside the user's own."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cpulaunch.bench.trial.child import Child
from cpulaunch.errors import ProgramError, UsageError
from cpulaunch.jobs import python_command

_SHALLOW = "name a commit that this clone has; in CI, fetch the whole history (fetch-depth: 0)"
_NO_REPOSITORY = "run it inside the project's git repository, where `git status` must work"
_HOOK_VARIABLES = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"
_WITH_CHILDREN = 'trap "kill -KILL 0" TERM; sh -c "$0" & wait $!'  # If we are killed, only this shell gets a signal.


class Checkout(NamedTuple):
    """Where one version runs."""

    folder: str  # its counterpart of the current folder
    environ: dict[str, str]
    venv: str | None
    original: Path  # the user's checkout
    tree: Path

    def moved(self, text: str) -> str:
        """Return `text` with paths into the user's checkout pointing into this tree, so that this version runs."""

        def counterpart(path: str) -> str:
            real = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            if os.path.isabs(path) and real.is_relative_to(self.original):
                there = self.tree / real.relative_to(self.original)
                return str(there) if os.path.lexists(there) else path
            return path

        # $PWD may reach the checkout through a link, and either may hold a space.
        starts = "|".join(re.escape(start) for start in (os.environ.get("PWD") or "/", str(self.original), "/"))
        paths = rf"(?<![\w./])(?:{starts})[^\s:;,'\")]*"
        return re.sub(paths, lambda found: counterpart(found[0]), counterpart(text))


@contextlib.contextmanager
def inside(checkout: Checkout | None) -> Iterator[None]:
    """Run a block in the folder and environment of a checkout, if there is one."""
    with contextlib.ExitStack() as undo:
        if checkout:
            undo.callback(_switch_to, os.getcwd(), dict(os.environ))
            _switch_to(checkout.folder, checkout.environ)
        yield


def _switch_to(folder: str, environ: dict[str, str]) -> None:
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)


def _environment() -> dict[str, str]:
    """Return the environment without the variables by which a git hook points git at the user's repository."""
    return {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}


def _git(*words: str | Path, hint: str = "check that git works here", may_fail: bool = False, stdin: str = "") -> str:
    if not shutil.which("git"):
        raise UsageError("--against-ref needs git, which is not on PATH", "install git")
    result = subprocess.run(["git", *words], env=_environment(), input=os.fsencode(stdin), capture_output=True)
    if result.returncode and not may_fail:
        # Git's own remedy comes last, so a long message loses its start.
        raise UsageError(f"--against-ref: {' '.join(os.fsdecode(result.stderr).split())[-2000:]}", hint)
    return "" if result.returncode else os.fsdecode(result.stdout).removesuffix("\n")


def _checkout_settings(tree: Path) -> list[str]:
    """Return git's options for filling a tree. Git LFS gives the files that are on this machine, and else pointers."""
    settings = {
        "core.hooksPath": tree / ".git/hooks",  # Git LFS installs hooks, which must not land in the user's folder.
        "filter.lfs.process": "git-lfs filter-process" if shutil.which("git-lfs") else "",
        "filter.lfs.smudge": "",
        "filter.lfs.required": "false",
        "lfs.url": tree.as_uri(),  # This repository has nothing to download.
        "lfs.skipDownloadErrors": "true",
    }
    return [word for name, value in settings.items() for word in ("-c", f"{name}={value}")]


def _commit(ref: str) -> str:
    return _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}", may_fail=True)


class Repository:
    """The user's repository, which is only read. `old` is empty if there is no earlier commit yet."""

    def __init__(self, ref: str) -> None:
        self._top = Path(_git("rev-parse", "--show-toplevel", hint=_NO_REPOSITORY))
        self.new, self.old = _commit("HEAD"), _commit(ref) if ref else ""
        if not self.new:
            raise UsageError("--against-ref: this repository has no commit", "commit first")
        is_whole = _git("rev-parse", "--is-shallow-repository") == "false"
        if ref and not self.old and not (is_whole and re.fullmatch(r"HEAD(~\d*|\^)", ref)):
            raise UsageError(f"--against-ref: there is no commit {ref[:60]!r}", _SHALLOW)

    def _files(self, *options: str) -> list[str]:
        """List files that are not ignored, and not in a virtual environment."""
        names = _git("-C", self._top, "ls-files", "-z", "--exclude-standard", *options).split("\0")[:-1]
        venvs = tuple(name.removesuffix("pyvenv.cfg") for name in names if name.endswith("/pyvenv.cfg"))
        return [name for name in names if not name.startswith(venvs) and "__pycache__/" not in name]

    def _borrow_history(self, tree: Path, commit: str) -> None:
        """Make `tree` a repository that is at `commit`, reads the user's objects, and has copies of the user's refs.

        A clone would need the user's repository to serve it. Git refuses that for a partial clone, and for another
        user's repository that `safe.directory` trusts only by the name of its work tree.
        """

        def path_of(name: str) -> Path:
            return self._top / _git("-C", self._top, "rev-parse", "--git-path", name)

        _git("init", "--quiet", "--template=", f"--object-format={_git('rev-parse', '--show-object-format')}", tree)
        (tree / ".git/objects/info/alternates").write_bytes(bytes(path_of("objects")) + b"\n")
        if path_of("shallow").exists():
            shutil.copyfile(path_of("shallow"), tree / ".git/shallow")
        _git("-C", tree, *_checkout_settings(tree), "update-ref", "--no-deref", "HEAD", commit)
        # A build may read its version from the tags.
        refs = _git(
            "for-each-ref", "--format=create %(refname) %(objectname)", "refs/tags", "refs/heads", "refs/remotes"
        )
        _git("-C", tree, *_checkout_settings(tree), "update-ref", "--stdin", stdin=refs and f"{refs}\n")

    def _fill(self, tree: Path, is_old: bool, command: Sequence[str]) -> None:
        """Fill `tree` with the files on disk, or if old, with the commit and the untracked files in `command`."""
        self._borrow_history(tree, self.old if is_old else self.new)
        if is_old:  # Reading every file of the commit makes a partial clone fetch those that it lacks.
            empty_tree = _git("hash-object", "-t", "tree", "--stdin")
            _git("-C", self._top, "diff-tree", "-r", "--shortstat", empty_tree, self.old)
        _git("-C", tree, *_checkout_settings(tree), "read-tree", "--reset", *["-u"] * is_old, "HEAD")
        if is_old:
            named = set(map(os.path.realpath, command))
            copied = [name for name in self._files("--others") if str(self._top / name) in named]
        else:
            copied = self._files("--others", "--cached")
        for name in copied:
            source, target = self._top / name, tree / name
            if os.path.lexists(source) and not os.path.lexists(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                if source.is_dir() and not source.is_symlink():  # a submodule
                    shutil.copytree(source, target, symlinks=True, ignore=shutil.ignore_patterns(".git"))
                else:
                    shutil.copy2(source, target, follow_symlinks=False)

    def check_out(self, folder: Path, is_old: bool, command: Sequence[str], setup: str | None) -> Checkout:
        tree, venv = folder / "tree", folder / "venv"
        self._fill(tree, is_old, command)
        here = tree / Path.cwd().relative_to(self._top)
        here.mkdir(parents=True, exist_ok=True)
        checkout = Checkout(str(here), {}, None if setup is None else str(venv), self._top, tree)
        environ = {name: checkout.moved(value) for name, value in _environment().items()} | {"PWD": str(here)}
        if setup is not None:
            python = shutil.which("python") or shutil.which("python3") or sys.executable
            _run([python, "-m", "venv", str(venv)], f"`{python} -m venv`", "/", environ)
            environ |= dict.fromkeys(("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT"), str(venv))
            # What --setup does not install must not be found in the user's own venv.
            kept = [one for one in os.get_exec_path(environ) if not os.path.exists(f"{one}/../pyvenv.cfg")]
            environ["PATH"] = ":".join([f"{venv}/bin", *kept])
            what = f"--setup in the {'old' if is_old else 'new'} version"
            _run(["sh", "-c", _WITH_CHILDREN, setup], what, str(here), environ)
        return checkout._replace(environ=environ)


def _run(argv: Sequence[str], what: str, folder: str, environ: dict[str, str]) -> None:
    child = Child(argv, keep_stdout=True, folder=folder, environ=environ)
    try:
        while not child.wait(1.0):
            pass
    finally:
        child.stop(1.0)
    if child.status:
        raise ProgramError(
            f"{what} exited with status {child.status}", "check that it works in a fresh clone", child.output
        )


def require_own_python(checkout: Checkout, command: Sequence[str]) -> None:
    """Raise UsageError if the command would run on a Python outside the checkout, with the user's own packages."""
    python = python_command.read(command, checkout.environ)
    if python and checkout.venv:
        program = next(filter(python_command.is_python, " ".join(python.interpreter).split()))
        found = os.path.abspath(shutil.which(program, path=checkout.environ["PATH"]) or program)
        if not found.startswith(os.path.dirname(checkout.venv)):
            message = f"{command[0]!r} runs on {found}, so both versions would import the same packages"
            raise UsageError(message, "have --setup install the program, and give its name without a folder")
