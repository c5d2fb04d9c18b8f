"""`cpulaunch topology`."""

from collections.abc import Iterable
from typing import Any

from cpulaunch.cli import types
from cpulaunch.cli.base import Command, Option, Values, json_option, open_root, show, show_json
from cpulaunch.cli.drawing import maps
from cpulaunch.cli.launch_options import options
from cpulaunch.console import Console
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Machine
from cpulaunch.host.dump import make_dump
from cpulaunch.host.machine import read_machine
from cpulaunch.linux import claims, files

SCHEMA = 1


def document(machine: Machine) -> dict[str, Any]:
    def groups(sets: Iterable[CpuSet] | None) -> list[list[int]] | None:
        return None if sets is None else [list(cpus) for cpus in sets]

    nodes = None
    if machine.nodes is not None:
        nodes = {str(node): list(cpus) for node, cpus in machine.nodes.items()}
    return {
        "schema": SCHEMA,
        "online": list(machine.online),
        "allowed": list(machine.allowed),
        "cores": groups(machine.cores),
        "packages": groups(machine.packages),
        "nodes": nodes,
        "memory_nodes": None if machine.memory_nodes is None else list(machine.memory_nodes),
        "l3": groups(machine.l3),
        "kinds": groups(machine.kinds),
        "isolated": list(machine.isolated),
        "quota": machine.quota,
        "memory": machine.memory and machine.memory._asdict(),
        "limits": [limit._asdict() for limit in machine.limits],
        "notes": [note._asdict() for note in machine.notes],
    }


def run(values: Values) -> int:
    """Show the machine's cores, nodes and caches, and what limits this process."""
    root = open_root(values["sysroot"])
    machine = read_machine(root)
    if values["dump"] is not None:
        files.check_writable(values["dump"])
        files.write_whole(values["dump"], make_dump(root))
        Console().say(f"wrote {values['dump']}; --sysroot reads it")
    held = claims.of_others(machine.online) if root.live else ()
    if values["json"]:
        show_json(document(machine) | {"claims": maps.claim_documents(held)})
    elif values["dump"] is None:
        show("\n".join(maps.machine_map(machine) + maps.claim_lines(held) + maps.note_lines(machine.notes)))
    return 0


command = Command(
    "topology",
    run,
    [
        json_option(),
        options.sysroot_option(),
        Option(
            "--dump",
            type=types.PATH,
            metavar="FILE",
            help="Save a description of this machine as a .tar.gz, for a bug report or --sysroot.",
        ),
    ],
)
