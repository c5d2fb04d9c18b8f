"""The life of a template: import the program's libraries, tell the launcher, and fork workers."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Collection, Container

from .. import patching, protocol
from ..temporary import SharedFolders
from . import effects, forking, too_late
from .libraries import LAZY_PARTS, PATCHERS, SAFE
from .program import Import, Program
from .seeds import generators

_DO_WITHOUT = "drop --preload"


class _Unfit(Exception):
    """The template cannot fork sound workers. The arguments are the cause and the remedy."""


def _first_folders(brief: protocol.Brief) -> list[str]:
    """Return what Python will put first on sys.path once `sitecustomize` has run, and what a server will."""
    folders = [os.getcwd()] if brief.apps else []
    if not getattr(sys.flags, "safe_path", False):
        folders.append(os.path.dirname(os.path.realpath(brief.target)) if brief.kind == "script" else os.getcwd())
    return folders


def _refuse_name_clashes(folders: list[str], loaded_at_start: Container[str]) -> None:
    """Refuse a program that has a file named like a standard module that the template has already imported."""
    for name in sorted({name.partition(".")[0] for name in sys.modules if name not in loaded_at_start}):
        spec = PathFinder.find_spec(name, folders)
        if spec and spec.has_location and name not in sys.builtin_module_names:
            raise _Unfit(f"{spec.origin} has the name of one of Python's modules", "rename it")


def _import(wanted: Import) -> None:
    __import__(wanted.module, fromlist=wanted.names)
    for loaded, parts in LAZY_PARTS.items():
        for part in parts if loaded in sys.modules else ():
            with contextlib.suppress(ImportError):  # Another release has other parts.
                __import__(part)


def _load(wanted: Import, brief: protocol.Brief, temporary: SharedFolders) -> set[str]:
    """Import a module, and return the variables that it has read."""
    is_named = wanted.module in brief.modules
    remedy = "leave it out of --preload-module" if is_named else _DO_WITHOUT
    optional = () if is_named else (ModuleNotFoundError,)  # The program may well do without it.
    files = effects.open_files()
    try:
        with too_late.recording() as reads, contextlib.suppress(*optional):
            _import(wanted)
    except (Exception, SystemExit) as error:
        cause = f"importing {wanted.module} fails ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
        raise _Unfit(cause, f"correct that, or {remedy}") from None
    effect = effects.unshareable(files, temporary.descriptors)
    for name in reads.intersection(brief.personal):
        effect = f"reads {name}, which differs from worker to worker"
    for name in filter(os.environ.get, brief.bindings):
        effect = f"sets {name}, which would bind all workers to the same CPUs"
    if effect:
        raise _Unfit(f"importing {wanted.module} {effect}", remedy)
    return reads


def _import_all(brief: protocol.Brief, imports: Collection[Import], temporary: SharedFolders) -> dict[str, set[str]]:
    """Import the libraries, and return the variables that each read. Named ones come first, as they may set some."""
    for patcher in PATCHERS:
        if any(patcher in wanted.modules for wanted in imports):
            raise _Unfit(f"the program imports {patcher}, which has to come before any library", _DO_WITHOUT)
    if effects.has_lasting_threads():
        raise _Unfit("Python has started threads before the program, which would not survive a fork", _DO_WITHOUT)
    reads: dict[str, set[str]] = {}
    for wanted in [*map(Import, brief.modules), *(one for one in imports if one.package in SAFE)]:
        names = _load(wanted, brief, temporary)
        for module in Import(wanted.module).modules:
            if module in sys.modules and (module not in reads or module == wanted.module):
                reads.setdefault(module, set()).update(names)
    return reads


def _prepare(brief: protocol.Brief, loaded_at_start: Container[str]) -> tuple[dict[str, set[str]], list[str]]:
    """Make this process ready to fork. Return what each import read, and the listed libraries left to the workers."""
    folders = _first_folders(brief)
    _refuse_name_clashes(folders, loaded_at_start)
    patching.arrange(patching.SEEDS, ["random", "numpy.random", "torch"])
    sys.path[:0] = folders
    temporary, program = SharedFolders(), Program(brief)
    reads = _import_all(brief, program.imports, temporary)
    left = sorted(name for name in SAFE & program.mentioned if name not in sys.modules and find_spec(name))
    for folder in folders:
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
    generators.before_forks()
    gc.collect()
    temporary.stop_watching()
    gc.freeze()  # A collection writes to each object that it visits, which would copy every page.
    forking.release_free_memory()
    return reads, left


def _send(channel: socket.socket, record: protocol.Record) -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()  # Each worker would print it again.
    channel.sendall(record.line())


def run(descriptor: int, loaded_at_start: Container[str]) -> None:
    """Run the template, and return only in each worker that is forked from it."""
    channel, launcher = socket.socket(fileno=descriptor), os.getppid()
    channel.set_inheritable(False)
    with channel.makefile("rb") as file:
        brief = protocol.Brief.read(file.readline())
    try:
        reads, left = _prepare(brief, loaded_at_start)
    except _Unfit as error:
        _send(channel, protocol.Unfit(cause=error.args[0], remedy=error.args[1]))
        channel.recv(1)  # Wait to be ended, since an exit could overtake the message and look like a crash.
        os._exit(0)
    imported = list(dict.fromkeys(Import(module).package for module in reads))
    _send(channel, protocol.Ready(imported=imported, left=left))
    order = forking.become_worker(forking.serve_forks(channel), channel, launcher)
    generators.renew()
    too_late.FirstImports(reads).watch()
    signal.pthread_sigmask(signal.SIG_SETMASK, order.blocked)
