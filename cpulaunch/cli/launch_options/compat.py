"""The flags of `torch.backends.xeon.run_cpu` and `ipexrun`, mapped onto ours. docs/migration.md has the table."""

from typing import Any

from cpulaunch.cli import types
from cpulaunch.cli.base import Option, Values, flag_of
from cpulaunch.cli.launch_options import options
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
# The settings that say how many workers there are, and how large.
_COUNTS = frozenset({"ninstances", "ncores_per_instance"})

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
    if flag not in _REFUSED:
        return None
    return UsageError(f"ipexrun's {flag} is not supported", _REFUSED[flag])


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def translate(flags: Values, variables: Values) -> tuple[Values, list[Note]]:
    """Rewrite the options in cpulaunch's own terms. A flag overrides a variable, even one with another name."""
    from_flags, flag_notes = _translate(flags)
    from_variables, variable_notes = _translate(variables)
    # A mode among the flags beats the variables' counts, and a count among the flags beats their mode.
    outranked: set[str] = set()
    if "one_per_node" in from_flags or "latency_mode" in flags:
        outranked |= _COUNTS
    if not _COUNTS.isdisjoint(from_flags):
        outranked.add("one_per_node")
        if "latency_mode" in variables:
            outranked.add("ncores_per_instance")
    kept = {name: value for name, value in from_variables.items() if name not in outranked}
    return kept | from_flags, flag_notes + variable_notes


def _translate(given: Values) -> tuple[Values, list[Note]]:
    values = dict(given)
    foreign = {}
    for flag in (*_RENAMED, *_SWITCHES, *_MODES):
        if _name(flag) in values:
            foreign[flag] = values.pop(_name(flag))
    set_by = {name: f"{flag_of(name)} {value}" for name, value in values.items()}
    if "rank" in values:
        values["ranks"] = RankSet({values.pop("rank")})
        set_by["ranks"] = set_by["rank"]
    for flag, value in foreign.items():
        for name, meaning in _settings_of(flag, value).items():
            if values.get(name, "auto") not in ("auto", meaning):
                raise UsageError(f"{flag} conflicts with {set_by[name]}", "give one of the two")
            values[name] = meaning
            set_by[name] = flag
    disabled = [backend for backend in ("numactl", "taskset") if f"--disable-{backend}" in foreign]
    _disable_backends(values, disabled)
    notes = _apply_mode(values, foreign)
    return values, notes


def _settings_of(flag: str, value: Any) -> Values:
    """Return the settings that a foreign flag stands for, whatever the other options are."""
    if flag in _RENAMED:
        _, setting = _RENAMED[flag]
        return {setting: value}
    return _SWITCHES.get(flag, {})


def _disable_backends(values: Values, disabled: list[str]) -> None:
    if values.get("backend") in disabled:
        raise UsageError(
            f"--disable-{values['backend']} conflicts with the backend of that name", "give one of the two"
        )
    if len(disabled) == 2 and values.get("backend", "auto") == "auto":
        values["backend"] = "none"
    elif disabled:
        values["disabled_backends"] = tuple(disabled)


def _apply_mode(values: Values, foreign: Values) -> list[Note]:
    modes = [flag for flag in ("--latency-mode", "--throughput-mode") if flag in foreign]
    if len(modes) > 1:
        raise UsageError("--latency-mode conflicts with --throughput-mode", "give one of the two")
    if not modes:
        if "--multi-instance" in foreign and _COUNTS.isdisjoint(values):
            values["one_per_node"] = True
        return []
    mode = modes[0]
    overridden = []
    for name in "ninstances", "ncores_per_instance", "use_logical_cores":
        if values.pop(name, None):
            overridden.append(flag_of(name))
    values.pop("siblings_count_as_cores", None)
    if mode == "--latency-mode":
        values["ncores_per_instance"] = LATENCY_MODE_CORES
    else:
        values["one_per_node"] = True
    if not overridden:
        return []
    message = f"{mode} overrides {' and '.join(overridden)}"
    return [Note("mode-overrides", message, "give one or the other", warning=True)]
