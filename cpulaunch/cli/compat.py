"""The flags of `torch.backends.xeon.run_cpu` and `ipexrun`, mapped onto ours. docs/migration.md has the table."""

from typing import Any

from cpulaunch.cli import options, types
from cpulaunch.cli.base import Option, Values
from cpulaunch.core.cpuset import CpuSet, NodeSet, RankSet
from cpulaunch.core.model import STRATEGIES, Note
from cpulaunch.errors import UsageError

LATENCY_MODE_CORES = 4

# An option with a value: what it takes, and the setting that gets the value.
_RENAMED: dict[str, tuple[Any, str]] = {
    "--instance-idx": (types.id_list(RankSet), "ranks"),
    "--nodes-list": (types.id_list(NodeSet), "node_id"),
    "--cores-list": (types.id_list(CpuSet), "core_list"),
    "--multi-task-manager": (("auto", "none", "numactl", "taskset"), "backend"),
    "--log-path": (types.PATH, "log_dir"),
    "--log-file-prefix": (types.FILE_NAME, "log_file_prefix"),
    "--strategy": (STRATEGIES, "strategy"),
}
# A switch, and the settings that it stands for.
_SWITCHES: dict[str, Values] = {
    "--use-logical-core": {"use_logical_cores": True, "siblings_count_as_cores": True},
    "--skip-cross-node-cores": {"cross_nodes": False},
    "--bind-numa-node": {"cross_nodes": False},
    "--enable-tcmalloc": {"memory_allocator": "tcmalloc"},
    "--enable-jemalloc": {"memory_allocator": "jemalloc"},
    "--use-default-allocator": {"memory_allocator": "default"},
    "--disable-iomp": {"omp_runtime": "default"},
    "--benchmark": {"keep_memory": True},
}
# Switches whose meaning depends on other options.
_MODES = "--latency-mode", "--throughput-mode", "--multi-instance", "--disable-numactl", "--disable-taskset"

_USE_MPI = "start the ranks with mpirun or torchrun, and put `cpulaunch --` before each rank's command"
_EDIT_SCRIPT = "cpulaunch never rewrites a script, so make that change in the script itself"
_REFUSED = {
    "--nnodes": _USE_MPI,
    "--nprocs-per-node": _USE_MPI,
    "--ccl-worker-count": f"set CCL_WORKER_COUNT with --env, {_USE_MPI}",
    "--logical-cores-for-ccl": f"keep cores free with --reserve-cores, {_USE_MPI}",
    "--master-addr": _USE_MPI,
    "--master-port": _USE_MPI,
    "--hostfile": _USE_MPI,
    "--extra-mpi-params": _USE_MPI,
    "--auto-ipex": _EDIT_SCRIPT,
    "--dtype": _EDIT_SCRIPT,
    "--auto-ipex-verbose": _EDIT_SCRIPT,
    "--disable-ipex-graph-mode": _EDIT_SCRIPT,
}


def compat_options() -> list[Option]:
    rows = [(flag, takes, "") for flag, (takes, _) in _RENAMED.items()]
    rows += [(flag, None, "") for flag in (*_SWITCHES, *_MODES)]
    return [options.build(row, hidden=True) for row in rows]


def refusal(flag: str) -> UsageError | None:
    """Return the error for one of ipexrun's flags that cpulaunch leaves to other tools."""
    flag = flag.replace("_", "-")
    return UsageError(f"ipexrun's {flag} is not supported", _REFUSED[flag]) if flag in _REFUSED else None


def _name(flag: str) -> str:
    return flag[2:].replace("-", "_")


def translate(flags: Values, variables: Values) -> tuple[Values, list[Note]]:
    """Rewrite the options in cpulaunch's own terms. A flag beats a variable, under whichever name."""
    (strong, notes), (weak, more_notes) = _translate(flags), _translate(variables)
    counts = {"ninstances", "ncores_per_instance"}
    outranked = counts if "one_per_node" in strong or "latency_mode" in flags else set()
    if counts & strong.keys():
        outranked |= {"one_per_node", *["ncores_per_instance"] * ("latency_mode" in variables)}
    return {name: value for name, value in weak.items() if name not in outranked} | strong, notes + more_notes


def _translate(given: Values) -> tuple[Values, list[Note]]:
    foreign = {flag: given[_name(flag)] for flag in (*_RENAMED, *_SWITCHES, *_MODES) if _name(flag) in given}
    values = {name: value for name, value in given.items() if name not in map(_name, foreign)}
    set_by = {name: f"--{name.replace('_', '-')} {value}" for name, value in values.items()}
    if "rank" in values:
        values["ranks"], set_by["ranks"] = RankSet({values.pop("rank")}), set_by["rank"]
    for flag, value in foreign.items():
        for name, meaning in ({_RENAMED[flag][1]: value} if flag in _RENAMED else _SWITCHES.get(flag, {})).items():
            if values.get(name, "auto") not in ("auto", meaning):
                raise UsageError(f"{flag} conflicts with {set_by[name]}", "give one of the two")
            values[name], set_by[name] = meaning, flag
    _disable_backends(values, [backend for backend in ("numactl", "taskset") if f"--disable-{backend}" in foreign])
    return values, _apply_mode(values, [flag for flag in foreign if flag.endswith("-mode")], foreign)


def _disable_backends(values: Values, disabled: list[str]) -> None:
    if values.get("backend") in disabled:
        raise UsageError(
            f"--disable-{values['backend']} conflicts with the backend of that name", "give one of the two"
        )
    if len(disabled) == 2 and values.get("backend", "auto") == "auto":
        values["backend"] = "none"
    elif disabled:
        values["disabled_backends"] = tuple(disabled)


def _apply_mode(values: Values, modes: list[str], foreign: Values) -> list[Note]:
    if len(modes) > 1:
        raise UsageError("--latency-mode conflicts with --throughput-mode", "give one of the two")
    if not modes:
        if "--multi-instance" in foreign and not {"ninstances", "ncores_per_instance"} & values.keys():
            values["one_per_node"] = True
        return []
    overridden = [name for name in ("ninstances", "ncores_per_instance", "use_logical_cores") if values.pop(name, None)]
    values.pop("siblings_count_as_cores", None)
    values |= {"ncores_per_instance": LATENCY_MODE_CORES} if modes == ["--latency-mode"] else {"one_per_node": True}
    flags = " and ".join(f"--{name.replace('_', '-')}" for name in overridden)
    return [Note("mode-overrides", f"{modes[0]} overrides {flags}", "give one or the other", True)] if flags else []
