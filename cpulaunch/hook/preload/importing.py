"""Import libraries one at a time, and check after each that a fork of this process would still be sound."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time
from typing import Any, Iterable, Iterator

from .hazards import Setting
from .own_code import Guard, OwnCode
from .sources import Import

# jemalloc stops its own thread in a child.
_HARMLESS_THREADS = {"jemalloc_bg_thd"}


class Unsafe(Exception):
    """An import has left this process unfit to fork."""

    def __init__(self, module: str, effect: str) -> None:
        self.module = module
        self.effect = effect


def _other_threads() -> bool:
    for thread in set(os.listdir("/proc/self/task")) - {os.readlink("/proc/self")}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", errors="replace") as name:
            if name.read().strip() not in _HARMLESS_THREADS:
                return True
    return False


def has_lasting_threads() -> bool:
    """A library that can survive a fork ends its threads just before one, as OpenBLAS does. So try one."""
    if not _other_threads():
        return False
    child = os.fork()
    if not child:
        os._exit(0)
    wait_for(child)
    for _ in range(20):  # A thread that has been joined is listed for a moment longer.
        if not _other_threads():
            return False
        time.sleep(0.01)
    return True


def wait_for(child: int) -> None:
    with contextlib.suppress(ChildProcessError):  # The caller ignores SIGCHLD.
        os.waitpid(child, 0)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _open_files() -> dict[str, str]:
    """Return what each descriptor is open on. Processes can share a device such as /dev/urandom, and nothing else."""
    found = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The listing's own descriptor is gone.
            target = os.readlink(f"/proc/self/fd/{number}")
            if not (stat.S_ISCHR(os.fstat(int(number)).st_mode) and target.endswith(("random", "null", "zero"))):
                found[number] = target
    return found


def _configures_logging() -> bool:
    return "logging" in sys.modules and bool(sys.modules["logging"].root.handlers)


def keep_temporary_folders() -> None:
    """The first worker to end would delete, for all, those that libraries have made at import."""
    finalize = getattr(sys.modules.get("weakref"), "finalize", None)
    for finalizer in list(getattr(finalize, "_registry", ())):
        details = finalizer.peek()
        if details and type(details[0]).__name__ == "TemporaryDirectory":
            finalizer.detach()


class Importer:
    """Carries out the steps of a scan. `personal` names the variables that differ from worker to worker."""

    def __init__(self, own: OwnCode, personal: Iterable[str], binding_variables: Iterable[str]) -> None:
        self._guard = Guard(own)
        self._personal = set(personal)
        self._personal_read: list[str] = []
        self._bindings = {name: os.environ.get(name) for name in binding_variables}
        self._mask = os.sched_getaffinity(0)
        self._files = _open_files()
        self._had_logging = _configures_logging()
        self.overwritten: dict[str, str | None] = {}  # what the program's own variables held before

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The personal variables are absent here, so whoever asks for one has asked by name."""
        environ_class: Any = type(os.environ)
        real_get = environ_class.__getitem__

        def get(environ: Any, name: str) -> Any:
            if name in self._personal:
                self._personal_read.append(name)
            return real_get(environ, name)

        environ_class.__getitem__ = get
        sys.meta_path.insert(0, self._guard)
        try:
            yield
        finally:
            sys.meta_path.remove(self._guard)
            environ_class.__getitem__ = real_get

    def set(self, setting: Setting) -> None:
        if setting.name in self._personal:
            return  # A library that reads it is not preloaded.
        self.overwritten.setdefault(setting.name, os.environ.get(setting.name))
        if not (setting.only_if_unset and setting.name in os.environ):
            os.environ[setting.name] = setting.value

    def load(self, wanted: Import) -> None:
        count = len(sys.modules)
        effect = None
        try:
            __import__(wanted.module, fromlist=wanted.names)
        except BaseException as error:
            # A module that is simply missing leaves no trace, and the program may well do without it.
            is_missing = isinstance(error, ImportError) and (len(sys.modules) == count or error.name == wanted.module)
            if not is_missing:
                effect = f"fails ({type(error).__name__})"
        if effect or len(sys.modules) != count or self._guard.refused:
            effect = self._reached_too_far() or effect or self._trace()
        if effect:
            raise Unsafe(wanted.module, effect)

    def _reached_too_far(self) -> str | None:
        if self._guard.refused:
            return f"runs the program's own {self._guard.refused}"
        if self._personal_read:
            return f"reads {self._personal_read[0]}, which differs from worker to worker"
        return None

    def _trace(self) -> str | None:
        """Name what the last import has left that workers could not share."""
        if has_lasting_threads():
            return "starts threads, which would not survive a fork"
        if _has_children():
            return "starts a process"
        for number, target in _open_files().items():
            if self._files.get(number) != target:
                return f"keeps {target} open, which workers would have to share"
        if os.sched_getaffinity(0) != self._mask:
            return "sets its own CPUs"
        for name, value in self._bindings.items():
            if os.environ.get(name) != value:
                return f"sets {name}"
        if _configures_logging() and not self._had_logging:
            return "configures logging, which the program may mean to do first"
        return None
