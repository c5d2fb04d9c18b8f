"""Give a child its descriptors, between the fork and the exec."""

import fcntl
import os
from collections.abc import Mapping


def place(sources: Mapping[int, int]) -> None:
    """Duplicate each source to the number that is its key. Copy all first, as a source may have a target's number."""
    first_free = max(sources, default=0) + 1
    copies = {target: fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, first_free) for target, source in sources.items()}
    for target, copy in copies.items():
        os.dup2(copy, target)
