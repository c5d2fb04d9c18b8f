"""Have a worker's Python load the hook."""

import os
from collections.abc import Mapping

HOOK_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "hook")


def path_with_hook(environ: Mapping[str, str]) -> str:
    """Return PYTHONPATH with the hook's folder first."""
    entries = environ["PYTHONPATH"].split(":") if environ.get("PYTHONPATH") else []
    return ":".join([HOOK_FOLDER, *(entry for entry in entries if entry != HOOK_FOLDER)])
