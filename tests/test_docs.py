"""The manual against the product."""

import re
import shlex
import shutil
import subprocess
import sys

import click
import pytest

from cpulaunch.cli import compat, main
from cpulaunch.cli.base import Option
from cpulaunch.planning.variables import HARMFUL_VARIABLES, THREAD_VARIABLES
from tests.support.machines import files, machine, write
from tests.support.running import PATIENCE, ROOT, SERVE, run

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(*languages):
    found = ((path, *block) for path, text in PAGES.items() for block in re.findall(r"```(\w*)\n(.*?)```", text, re.S))
    return [pytest.param(language, code, id=path.name) for path, language, code in found if language in languages]


def page(name):
    return PAGES[ROOT / "docs" / name]


def section(name, heading):
    return page(name).split(f"\n## {heading}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize(("language", "code"), blocks("sh", "python"))
@pytest.mark.slow
def test_the_commands_run(language, code, tmp_path):
    shutil.copy(SERVE, tmp_path)
    command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=4 * PATIENCE)
    assert (result.returncode, bool(result.stdout)) == (0, True), result.stderr


def test_the_commands_that_need_a_server_or_a_cluster_at_least_parse():
    text = "\n".join(block.values[1] for block in blocks("text", "bash", "console")).replace("\\\n", "")
    lines = re.findall(r"(?:^|\$ |&& |python |none |\d )cpulaunch ((?:-|bench -|tune -|redirect -).*)", text, re.M)
    assert len(lines) > 8
    for words in map(shlex.split, lines):
        verb = words.pop(0) if words[0] in main.VERBS else "launch"
        assert main.load(verb).make_context(verb, words).params["command"]


def test_the_readmes_output_is_what_two_sockets_give(tmp_path):
    plan = run("--ninstances", 4, "--dry-run", "--sysroot", write(tmp_path, files(machine()))).stdout
    shown = re.findall(r"cpulaunch: worker (\d): CPUs (\S+), (\d) threads, memory (node \d)", PAGES[ROOT / "README.md"])
    assert [(rank, cpus, node, threads) for rank, cpus, threads, node in shown] == re.findall(
        r"^(\d) +(\S+) +(node \d) +(\d)", plan, re.M
    )


def test_the_option_reference_explains_every_option_of_the_help_in_its_own_words():
    command = main.load("launch")
    context = click.Context(command)
    records = filter(None, (param.get_help_record(context) for param in command.params if isinstance(param, Option)))
    rows = dict(re.findall(r"^\| `(-.*?)` \| (.*) \|$", page("options.md").replace("\\|", "|"), re.M))
    helps = dict(records)
    assert sorted(rows) == sorted([*helps, "-h", "--help"])
    assert [flags for flags in helps if helps[flags] in rows[flags]] == []
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", run("--help").stdout, re.M)
    assert sorted(listed) == sorted(re.search(r"--[\w-]+", flags)[0] for flags in [*helps, "--help"])


def test_every_other_option_and_variable_is_documented():
    everything = "\n".join(PAGES.values())
    verbs = [param for verb in main.VERBS for param in main.load(verb).params if isinstance(param, Option)]
    assert [option.flag for option in verbs if not re.search(rf"{option.flag}\b", everything)] == []
    assert [option.flag for option in compat.compat_options() if option.flag not in page("migration.md")] == []
    assert [name for name in (*THREAD_VARIABLES, *HARMFUL_VARIABLES) if name not in page("threads.md")] == []


def test_contributing_pictures_and_lists_exactly_the_folders_that_exist():
    folders = sorted({path.parent.name for path in (ROOT / "cpulaunch").glob("*/*.py")})
    listed = re.findall(r"^\| `(\w+)/` \|", section("CONTRIBUTING.md", "Folders"), re.M)
    picture = section("CONTRIBUTING.md", "The path of a launch").split("```")[1]
    assert sorted(listed) == folders
    assert sorted(re.findall(r"(\w+)/", picture)) == folders


def test_contributing_shows_the_layers_that_are_enforced():
    contract = re.search(r"^layers = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    shown = section("CONTRIBUTING.md", "Import layers").split("```")[1].splitlines()[1:]
    assert shown == re.findall(r'"(.*?)"', contract)


def test_contributing_names_only_files_that_exist():
    names = re.findall(r"`([\w/]+\.py)`", page("CONTRIBUTING.md"))
    assert names
    assert [name for name in names if not (ROOT / "cpulaunch" / name).exists() and not (ROOT / name).exists()] == []


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            found = (path.parent / target).resolve() if target else path
            assert found.exists(), (path.name, target)
            headings = re.findall(r"^#+ (.*)", PAGES.get(found, ""), re.M)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (path, anchor)
