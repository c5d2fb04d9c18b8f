"""A temporary folder that even a KILL does not leave behind."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a new folder. A helper shell removes it when the block ends or this process dies."""
    top = os.path.realpath(tempfile.mkdtemp(prefix="cpulaunch-"))
    script = 'PATH=$PATH:/bin; read -r line; chmod -R u+rwX "$0"; rm -rf "$0" || { sleep 10; rm -rf "$0"; }'
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        ["/bin/sh", "-c", script, top], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ):
        yield Path(top)
