"""Imports run one way, and the pure parts are pure. The contracts are in pyproject.toml."""

import ast
import doctest
import importlib
import os
import re
import shutil
import subprocess

import pytest

from tests.support.running import ROOT, require

SOURCES = sorted((ROOT / "cpulaunch").rglob("*.py"))
# Any other module is checked as soon as its docstring says "Pure".
PURE = ("core/*.py", "planning/*.py", "errors.py", "supervisor/rules/*.py")
PURE += tuple(
    str(path.relative_to(ROOT / "cpulaunch"))
    for path in SOURCES
    if path.name != "__init__.py" and re.search(r"Pure", ast.get_docstring(ast.parse(path.read_text())) or "")
)
HARMLESS_MODULES = {"__future__", "collections", "enum", "itertools", "math", "operator", "re", "typing", "zlib"}
HARMLESS_NAMES = {"signal": {"SIGHUP", "SIGINT", "SIGKILL", "SIGPIPE", "SIGTERM", "Signals"}}
IMPURE_BUILTINS = {"open", "print", "input", "exec", "eval", "__import__"}


@pytest.fixture
def package(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return shutil.copytree(ROOT / "cpulaunch", tmp_path / "cpulaunch", ignore=shutil.ignore_patterns("__pycache__"))


def lint(folder):
    command, env = [require("lint-imports"), "--no-cache"], os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def impurities(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (one.name for one in node.names if one.name not in HARMLESS_MODULES)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.partition(".")[0]
            if package not in {*HARMLESS_MODULES, "cpulaunch"}:
                yield from {one.name for one in node.names} - HARMLESS_NAMES.get(package, set())
        elif isinstance(node, ast.Name) and node.id in IMPURE_BUILTINS:
            yield node.id


def test_imports_run_one_way():
    result = lint(ROOT)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("core/model.py", "from cpulaunch import cli"),
        ("host/cgroup.py", "def late():\n    import cpulaunch.cli.main"),
    ],
)
@pytest.mark.slow
def test_an_import_against_the_layers_is_caught(package, file, line):
    with (package / file).open("a") as source:
        source.write(f"\n{line}\n")
    assert "BROKEN" in lint(package.parent).stdout


@pytest.mark.slow
def test_a_renamed_folder_is_caught(package):
    (package / "bench").rename(package / "trials")
    assert lint(package.parent).returncode == 1


@pytest.mark.parametrize("pattern", PURE)
def test_the_pure_parts_reach_no_file_clock_or_process(pattern):
    found = {path.name: list(impurities(path.read_text())) for path in (ROOT / "cpulaunch").glob(pattern)}
    assert found
    assert not any(found.values()), found


def test_each_folder_is_small_and_says_where_to_start_reading():
    for init in [path for path in SOURCES if path.name == "__init__.py" and path.parent.name != "cpulaunch"]:
        names = [path.name for path in init.parent.glob("*.py") if path != init]
        assert len(names) <= 15, init.parent
        assert any(name in ast.get_docstring(ast.parse(init.read_text())) for name in names), init


@pytest.mark.parametrize("path", [path for path in SOURCES if ">>> " in path.read_text()], ids=lambda path: path.stem)
def test_the_examples_in_docstrings_are_true(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module)
    assert (failed, attempted > 0) == (0, True)


def test_the_hook_imports_nothing_of_cpulaunch():
    files = list((ROOT / "cpulaunch" / "hook").rglob("*.py"))
    assert files
    assert not [path for path in files if re.search(r"^\s*(from|import) cpulaunch", path.read_text(), re.MULTILINE)]


@pytest.mark.parametrize("source", ["import os", "from time import time", "from signal import alarm", "open('x')"])
def test_an_impurity_is_caught(source):
    assert list(impurities(source))
