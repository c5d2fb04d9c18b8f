"""The life of a template: read the program, import its libraries, tell the launcher, and fork workers."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import signal
import socket
import sys
from importlib.machinery import PathFinder
from typing import Any, Container, NoReturn

from ..cache import private_folder
from . import entry, forking, seeds
from .hazards import Setting
from .importing import Importer, Unsafe, has_lasting_threads, keep_temporary_folders
from .lazy_imports import COMPANIONS, Learner, Record
from .own_code import OwnCode, top_level
from .scan import Barrier, Scan
from .sources import Import, Sources, Unreadable

_DO_WITHOUT = "drop --preload"
_MOST_UNSAFE = 3  # each costs a new template


class Template:
    """`brief` is the launcher's description of the program, with the imports that earlier templates found `unsafe`."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        with channel.makefile("rb") as file:
            self._brief: dict[str, Any] = json.loads(file.readline())
        self._launcher = os.getppid()
        self._own = OwnCode()
        self._sources = Sources(self._own)
        self._scan = Scan(self._own, self._sources, self._brief["binding_variables"])
        self._notes: list[tuple[str, str, bool]] = []
        self._record: Record | None = None
        self._program_variables: dict[str, str] = {}

    def _tell(self, **message: object) -> None:
        for stream in sys.stdout, sys.stderr:
            if stream:
                stream.flush()  # Each worker would print it again.
        self._channel.sendall(json.dumps({"notes": self._notes, **message}).encode() + b"\n")

    def _leave(self, **message: object) -> NoReturn:
        """Wait to be ended, since an exit could overtake the message and look like a crash."""
        self._tell(**message)
        self._channel.recv(1)
        os._exit(0)

    def give_up(self, cause: str, remedy: str) -> NoReturn:
        self._notes = [(f"--preload cannot fork the workers, since {cause}", remedy, True)]
        self._leave(verdict="unfit", sources=self._sources.stamps)

    def prepare(self, loaded_at_start: Container[str]) -> None:
        """Import all that is safe. If an import proves not to be, a new template has to do without it."""
        folders, search_path = entry.first_folders(self._brief["kind"], self._brief["target"]), list(sys.path)
        sys.path[:0] = folders
        try:
            entry.follow(self._brief, self._own, self._sources, self._scan)
        except Unreadable as error:
            self.give_up(str(error), f"correct that, or {_DO_WITHOUT}")
        folders = sys.path[: len(sys.path) - len(search_path)]
        self._refuse_shadows(folders, loaded_at_start)
        importer = Importer(self._own, self._brief["personal"], self._brief["binding_variables"])
        try:
            with importer.watching():
                barrier, left = self._import_in_order(importer)
                if barrier is None:
                    self._import_lazy_ones(importer)
        except Unsafe as error:
            if self._record:
                self._record.mark_unsafe(error.module)
            self._leave(verdict="again", module=error.module, effect=error.effect)
        if barrier:
            self._explain(barrier, left)
        for folder in folders:
            with contextlib.suppress(ValueError):
                sys.path.remove(folder)
        self._program_variables = {name: os.environ[name] for name in importer.overwritten if name in os.environ}
        _update_environment(importer.overwritten)

    def _refuse_shadows(self, folders: list[str], loaded_at_start: Container[str]) -> None:
        """This code has imported modules of Python's, in whose place the program would get a file of its own."""
        for name in sorted({top_level(name) for name in sys.modules if name not in loaded_at_start}):
            spec = PathFinder.find_spec(name, folders)
            if spec and spec.has_location and name not in sys.builtin_module_names:
                self.give_up(f"{spec.origin} has the name of one of Python's modules", "rename it")

    def _import_in_order(self, importer: Importer) -> tuple[Barrier | None, list[str]]:
        """Return what stopped it, and the installed libraries that are left to the workers."""
        steps = self._scan.steps
        for index, step in enumerate(steps):
            if isinstance(step, Setting):
                importer.set(step)
            elif step.module in self._brief["unsafe"]:
                later = [one.module for one in steps[index + 1 :] if isinstance(one, Import)]
                cause = f"importing {step.module} {self._brief['unsafe'][step.module]}"
                left = [step.module, *filter(self._own.is_installed, later), *self._scan.left]
                return Barrier(cause, "import it after the other libraries"), left
            else:
                importer.load(step)
        return self._scan.barrier, self._scan.left

    def _import_lazy_ones(self, importer: Importer) -> None:
        unsafe = self._brief["unsafe"]
        for module, effect in unsafe.items():
            self._notes.append((f"--preload leaves {module} to each worker: importing it {effect}", "", False))
        if len(unsafe) >= _MOST_UNSAFE:
            return
        digest = self._sources.digest.copy()
        digest.update(json.dumps([sys.executable, os.getcwd(), self._brief["identity"]]).encode())
        try:
            self._record = Record(private_folder("imports"), digest.hexdigest()[:32])
        except OSError as error:
            message = f"--preload cannot keep its list of lazy imports in {error.filename} ({error.strerror})"
            self._notes.append((message, "set XDG_CACHE_HOME to a writable folder", False))
        for module in self._record.unforeseen[:1] if self._record else ():
            message = f"--preload leaves later imports to each worker, since no import statement names {module}"
            self._notes.append((message, "import it by name", False))
        companions = [second for first, second in COMPANIONS.items() if first in sys.modules]
        for module in companions + (self._record.modules if self._record else []):
            if module not in unsafe and not self._own.holds(module):
                importer.load(Import(module))

    def _explain(self, barrier: Barrier, left: list[str]) -> None:
        names = list(dict.fromkeys(top_level(module) for module in left if module not in sys.modules))
        if not names:
            message = f"--preload leaves lazy imports to each worker, since {barrier.cause}"
            self._notes.append((message, barrier.remedy, False))
            return
        modules = [step.module for step in self._scan.steps if isinstance(step, Import)]
        if not any(self._own.is_installed(module) for module in modules if module in sys.modules):
            self.give_up(barrier.cause, barrier.remedy)
        listed = ", ".join(names[:3]) + (" and more" if len(names) > 3 else "")
        self._notes.append((f"--preload leaves {listed} to each worker, since {barrier.cause}", barrier.remedy, True))

    def settle(self) -> None:
        """Make this process cheap to share, and tell the launcher that it is ready."""
        if has_lasting_threads():
            self.give_up("Python has started threads before the program, which would not survive a fork", _DO_WITHOUT)
        try:
            forking.show_in_proc(forking.take_arguments(sys.argv[1:]))
        except (OSError, KeyError):
            self._notes.append(("this kernel's /proc shows a forked worker with its template's arguments", "", False))
        gc.collect()
        keep_temporary_folders()
        gc.freeze()  # A collection writes to each object that it visits, which would copy every page.
        forking.release_free_memory()
        self._tell(verdict="ready", sources=self._sources.stamps)

    def fork_workers(self) -> None:
        """Return in each worker."""
        order = forking.become_worker(forking.serve_forks(self._channel), self._channel, self._launcher)
        _update_environment(order["variables"])
        with contextlib.suppress(OSError, KeyError):  # `settle` has said so.
            forking.show_in_proc(forking.take_arguments(order["arguments"]))
        seeds.renew()
        if self._record:
            expected = {**os.environ, **self._program_variables}
            sys.meta_path.insert(0, Learner(self._record, self._own, self._sources.stamps, expected))
        signal.pthread_sigmask(signal.SIG_SETMASK, order["blocked"])


def _update_environment(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def run(descriptor: int, loaded_at_start: Container[str]) -> None:
    """Be the template, and return in each worker that is forked from it."""
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    template = Template(channel)
    try:
        template.prepare(loaded_at_start)
        template.settle()
    except Exception as error:
        template.give_up(f"its template failed with {error!r}", _DO_WITHOUT)
    template.fork_workers()
