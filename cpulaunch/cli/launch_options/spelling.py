"""Find the variables that look like ours but that no option reads."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from cpulaunch.core.model import Note

_PREFIX = "CPULAUNCH_"
_LIKE_OURS = r"CPU_?LAUNCH(?:ER)?_(.+)"
# What cpulaunch sets for its workers, and the options that only some verbs have.
_OURS = r"CPULAUNCH_(WORKER_.+|REDIRECT_PYTHON|DRY_RUN|JSON|SYSROOT|INPUT|OUTPUT|RESUME)"
# Kubernetes and Docker describe each service, such as one named cpulaunch-example, in variables like these.
_SERVICE_LINK = r"_SERVICE_(HOST|PORT(_.+)?)$|_PORT_[0-9]+_(TCP|UDP|SCTP)(_.+)?$"
_SERVICE_ADDRESS = "tcp://", "udp://", "sctp://"
_SYNONYMS = {"N": "NINSTANCES", "WORKERS": "NINSTANCES", "NUM_WORKERS": "NINSTANCES", "PORT": "BASE_PORT"}


def misspelt(environ: Mapping[str, str], known: Iterable[str]) -> list[Note]:
    """Return a note for each unknown variable, with a known name that is close. Values, maybe secret, are not shown."""
    names = set(known)
    options = [name.removeprefix(_PREFIX) for name in sorted(names)]
    notes = []
    for name, value in sorted(environ.items()):
        if not value or name in names:
            continue
        match = re.fullmatch(_LIKE_OURS, name.upper().replace("-", "_"))
        if not match or re.fullmatch(_OURS, name) or _is_service_link(name, value):
            continue
        message = f"{name[:80]} is set, but no option reads it"
        close = get_close_matches(_SYNONYMS.get(match[1], match[1][:80]), options, n=1, cutoff=0.7)
        if close:
            notes.append(Note("misspelt-variable", message, f"did you mean {_PREFIX}{close[0]}?", warning=True))
        else:
            notes.append(Note("unknown-variable", message, "see cpulaunch --help"))
    return notes


def _is_service_link(name: str, value: str) -> bool:
    return bool(re.search(_SERVICE_LINK, name)) or (name.endswith("_PORT") and value.startswith(_SERVICE_ADDRESS))
