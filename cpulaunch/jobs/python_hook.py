"""Have a worker's Python load the hook, and tell it what to do."""

import os
from collections.abc import Mapping

from cpulaunch.hook import protocol
from cpulaunch.jobs.settings import Settings

HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(protocol.__file__)), "boot")


def path_with_hook(environ: Mapping[str, str]) -> str:
    """Return PYTHONPATH with the hook's folder first."""
    entries = environ["PYTHONPATH"].split(":") if environ.get("PYTHONPATH") else []
    return ":".join([HOOK_FOLDER, *(entry for entry in entries if entry != HOOK_FOLDER)])


def cache_folder(environ: Mapping[str, str]) -> str:
    home = environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(home):
        home = os.path.join(environ.get("HOME") or os.path.expanduser("~"), ".cache")
    return os.path.abspath(os.path.join(home, "cpulaunch"))


def variables(
    settings: Settings, environ: Mapping[str, str], followers: Mapping[str, str], node: int | None, onednn: bool
) -> dict[str, str]:
    """Return what to set on top of `environ`. A launch inside a worker keeps that worker's link to its launcher."""
    tunes = not (settings.plain or settings.environment.no_python_hook)
    found = {"PYTHONPATH": path_with_hook(environ)} if tunes or settings.lends_sockets else {}
    if found or protocol.VARIABLE in environ:
        hook = protocol.settings_in(environ).replace(
            log="quiet" if settings.logging.quiet else settings.logging.log_format,
            followers=followers,
            onednn=onednn,
            cache=cache_folder(environ) if settings.program.preload else "",
            node=node if settings.program.preload else None,
        )
        found[protocol.VARIABLE] = hook.encode()
    return found
