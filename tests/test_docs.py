"""The manual against the product."""

import re
import shlex
import shutil
import sys

import click
import pytest

from cpulaunch.cli import main
from cpulaunch.cli.base import Option
from cpulaunch.cli.launch_options import compat
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.planning.variables import HARMFUL_VARIABLES, THREAD_VARIABLES
from cpulaunch.serving.readiness.judge import STATES
from tests.support.machines import files, machine, write
from tests.support.manual import PAGES, TUTORIAL, check_console, run_block, shell
from tests.support.running import ROOT, SERVE, run, run_json


def blocks(*languages, but=TUTORIAL):
    """The tutorial needs a real model, so the peers tier runs it."""
    pages = ((path, text) for path, text in PAGES.items() if path != but)
    found = ((path, *block) for path, text in pages for block in re.findall(r"```(\w*)\n(.*?)```", text, re.S))
    return [pytest.param(language, code, id=path.name) for path, language, code in found if language in languages]


def page(name):
    return PAGES[ROOT / "docs" / name]


def section(name, heading):
    return page(name).split(f"\n## {heading}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize(("language", "code"), blocks("sh", "python"))
@pytest.mark.slow
@pytest.mark.usefixtures("two_cpus")
def test_the_commands_run(language, code, tmp_path):
    shutil.copy(SERVE, tmp_path)
    run_block(shell(code) if language == "sh" else (sys.executable, "-c", code), tmp_path)


@pytest.mark.parametrize(("language", "code"), blocks("console"))
@pytest.mark.slow
@pytest.mark.usefixtures("two_cpus")
def test_the_commands_print_what_is_shown(language, code, tmp_path):
    shutil.copy(SERVE, tmp_path)
    check_console(code, tmp_path)


@pytest.mark.slow
def test_the_lines_that_report_readiness_do(launch):
    lines = re.search(r"```text\n(.*?)```", section("production.md", "Workers with no port"), re.S)[1]
    running = launch("--notify", "--", sys.executable, "-c", f"import os, signal, socket\n{lines}signal.pause()")
    running.expect("the worker serves")


def test_the_commands_that_need_a_server_or_a_cluster_at_least_parse():
    text = "\n".join(block.values[1] for block in blocks("text", "bash", "console", but=None)).replace("\\\n", "")
    lines = re.findall(
        r"(?:^|\$ |&& |python |none |failed |\d )cpulaunch ((?:bench |tune |map |redirect )?-.*)", text, re.M
    )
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
    assert [name for name in (*THREAD_VARIABLES, *HARMFUL_VARIABLES) if name not in page("internals.md")] == []


def test_the_reference_explains_every_state():
    assert tuple(re.findall(r"^\| `(\w+)` \|", section("reference.md", "Metrics").split("| State")[1], re.M)) == STATES


@pytest.mark.slow
def test_the_tables_of_masks_are_what_two_sockets_give(tmp_path):
    sysroot = write(tmp_path, files(machine()))
    rows = re.findall(r"^\| `(-.*?)` \| (.+?) \| (.+?) \|", section("internals.md", "Placement"), re.M)
    compared = re.findall(r"^\| `run_cpu(.*?)` \| (.+?) \| (.+?) \|", page("migration.md"), re.M)
    assert rows and compared
    rows += [(line, ours.replace("the same", theirs), None) for line, theirs, ours in compared]
    for line, masks, threads in rows:
        plan = run_json(*shlex.split(line), "--dry-run", "--json", "--sysroot", sysroot)
        workers = [worker for worker in plan["workers"] if worker["start"]]
        assert " / ".join(str(CpuSet(worker["cpus"])) for worker in workers) == masks, line
        assert threads in (None, " / ".join(str(worker["threads"]) for worker in workers)), line


def test_contributing_lists_the_folders_in_the_order_of_the_enforced_layers():
    contract = re.search(r"^layers = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    folders = {path.parent.name for path in (ROOT / "cpulaunch").glob("*/*.py")}
    listed = re.findall(r"^\| `(\w+)/` \|", section("CONTRIBUTING.md", "Folders"), re.M)
    assert sorted(listed) == sorted(folders)
    layers = [name for name in re.findall(r"\w+", contract) if name in folders]
    assert [name for name in listed if name in layers] == layers


def test_contributing_names_only_files_that_exist():
    names = re.findall(r"`([\w/]+\.py)`", page("CONTRIBUTING.md"))
    assert names
    assert [name for name in names if not (ROOT / "cpulaunch" / name).exists() and not (ROOT / name).exists()] == []


def test_links_lead_somewhere():
    pages = PAGES | {ROOT / "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text()}
    for path, text in pages.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            found = (path.parent / target).resolve() if target else path
            assert found.exists(), (path.name, target)
            headings = re.findall(r"^#+ (.*)", pages.get(found, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (path, anchor)


def test_troubleshooting_quotes_messages_that_exist():
    source = "\n".join(path.read_text() for path in (ROOT / "cpulaunch").rglob("*.py"))
    tables = page("troubleshooting.md").partition("| Finding |")[0]
    quoted = re.findall(r"^\| [^|`]*`([^`]+ [^`]+)` \|", tables, re.M)
    assert len(quoted) > 25
    assert [words for words in quoted if words not in source] == []


def test_the_celery_command_forks_no_pool():
    """A task in a forked pool hangs once torch has run with several threads."""
    assert "--pool solo" in re.search(r"^\| Celery \|.*", page("serving.md"), re.M)[0]
