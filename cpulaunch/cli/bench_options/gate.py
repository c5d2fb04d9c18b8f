"""Run the gate, which is the regression check of `bench`: its options, the older version's arms, and comparisons."""

import os
from collections.abc import Callable
from contextlib import ExitStack

from cpulaunch.bench.gate import baseline, result_file, same_install, versions
from cpulaunch.bench.measure import require_one_unit
from cpulaunch.bench.results import Results
from cpulaunch.bench.trial import checkouts
from cpulaunch.bench.trial.checkouts import Checkout
from cpulaunch.bench.trial.scratch import scratch_folder
from cpulaunch.cli import types
from cpulaunch.cli.base import Option, Values
from cpulaunch.cli.bench_options.arms import ArmMaker, require_program
from cpulaunch.cli.bench_options.measuring import command_words
from cpulaunch.cli.launch_options.request import Given
from cpulaunch.core.model import Note
from cpulaunch.errors import CpulaunchError, UsageError

_DEFAULT_MAX_REGRESSION = 5.0


def options() -> list[Option]:
    def option(flag: str, metavar: str, text: str) -> Option:
        return Option(flag, metavar=metavar, heading="Gate", help=text)

    return [
        option("--against-ref", "REF", "Compare with this git commit, in the same rounds."),
        option("--setup", "'COMMAND'", "Run this in each commit's new venv, like 'pip install .'."),
        option("--against", "'COMMAND'", "Compare with this older version of COMMAND, in the same rounds."),
        Option("--baseline", type=types.PATH, metavar="FILE", heading="Gate", help="Compare with an earlier --json."),
        Option(
            "--max-regression",
            type=types.Number("percent", most=100),
            heading="Gate",
            help=f"Exit with 1 if clearly slower by more than this. Default: {_DEFAULT_MAX_REGRESSION:g}.",
        ),
    ]


class Gate:
    """The gate checks a run for regressions. It validates its options when it is made, before anything is measured."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self.has_versions = values["against"] is not None or values["against_ref"] is not None
        self.limit = _DEFAULT_MAX_REGRESSION if values["max_regression"] is None else values["max_regression"]
        self._is_asked_for = self.has_versions or values["baseline"] is not None
        self._earlier: baseline.Baseline | None = None
        if values["max_regression"] is not None and not self._is_asked_for:
            raise UsageError("--max-regression has nothing to compare with", "add --against-ref REF or --baseline FILE")
        if values["against"] is not None and values["against_ref"] is not None:
            raise UsageError("--against conflicts with --against-ref", "give one of the two")
        if values["setup"] is not None and values["against_ref"] is None:
            raise UsageError("--setup has no commits to set up", "add --against-ref REF")
        if self.has_versions and values["rounds"] < 2:
            raise UsageError("two versions cannot be told from noise in one round", "use --rounds 5 or more")
        for report in filter(values.get, ("svg", "markdown")):
            if values["baseline"] and os.path.realpath(values[report]) == os.path.realpath(values["baseline"]):
                raise UsageError(f"--{report} would overwrite the baseline", "give it a file of its own")
        ref = values["against_ref"]
        self._repository = None if ref is None else checkouts.Repository(ref.strip())

    def read_baseline(self, results: Results) -> int | None:
        """Load the baseline into `results`. Return its latency percentile, which this run must use as well."""
        path = self._values["baseline"]
        results.max_regression = self.limit if self._is_asked_for else None
        if path is not None and not os.path.lexists(path):
            results.notes.append(Note("first-night", f"there is no baseline {path!r} yet", "write one with --json"))
        elif path is not None:
            self._earlier = result_file.load(path, results.measure)
            results.history = self._earlier.nights
        return self._earlier.percentile if self._earlier else None

    def add_older_version(
        self, results: Results, maker: ArmMaker, launches: dict[str, Given], kept: ExitStack, say: Callable[[str], None]
    ) -> None:
        """Insert before each arm in `launches` an arm that launches the older version in the same way."""
        old = new = None
        if self._repository:
            old, new = self._check_out(self._repository, results, kept, say)
            for name, given in launches.items():
                results.arms[name], _ = maker.arm(name, given, new)
            require_program(maker.prepared(maker.common, new), new)
            if not old:
                results.notes.append(Note("first-night", "--against-ref names no earlier commit yet"))
                return
        older_command = maker.common.command if old else command_words("--against", self._values["against"])
        if not older_command:
            raise UsageError("--against names no command", "write it like --against 'python old/work.py'")
        results.older_command = older_command
        present, results.arms = results.arms, {}
        for name, arm in present.items():
            if name in launches:
                older_name = results.older_arms[name] = f"{name} (old)"
                if older_name in present:
                    raise UsageError(f"--arm: the older version needs the name {older_name!r}", "choose another name")
                try:
                    older = launches[name]._replace(command=older_command)
                    require_program(maker.prepared(older, old), old)
                except CpulaunchError as error:
                    flag = "--against-ref: in the old version" if old else "--against"
                    raise type(error)(f"{flag}: {error.message}", error.hint) from None
                results.arms[older_name], _ = maker.arm(older_name, older, old)
            results.arms[name] = arm
        for note in same_install.notes(_origins(maker, older_command, old), _origins(maker, maker.common.command, new)):
            if self._repository:
                raise UsageError(note.message, note.hint)
            results.notes.append(note)

    def _check_out(
        self, repository: checkouts.Repository, results: Results, kept: ExitStack, say: Callable[[str], None]
    ) -> tuple[Checkout | None, Checkout]:
        folder = kept.enter_context(scratch_folder())
        results.commit, results.older_commit = repository.new, repository.old or None
        made = {}
        for version in ("old", "new") if repository.old else ("new",):
            say(f"setting up the {version} version ({repository.old[:10] if version == 'old' else 'your files'})")
            made[version] = repository.check_out(
                folder / version, version == "old", results.command, self._values["setup"]
            )
        return made.get("old"), made["new"]

    def compare(self, results: Results) -> None:
        if not (self._is_asked_for and results.complete) or results.is_busy:
            return
        results.comparisons += versions.compare(results, self.limit)
        results.comparisons += versions.over_the_limit(results)
        if self._earlier:
            require_one_unit([self._earlier.unit, *(sample.unit for sample in results.every_sample)])
            comparisons, notes = baseline.compare(results, self._earlier, self.limit)
            results.comparisons += comparisons
            results.notes += notes


def _origins(maker: ArmMaker, command: tuple[str, ...], checkout: Checkout | None) -> dict[str, str]:
    project, job = os.getcwd(), maker.prepared(maker.common._replace(command=command), checkout).jobs[0]
    with checkouts.inside(checkout):
        return same_install.origins(job, project)
