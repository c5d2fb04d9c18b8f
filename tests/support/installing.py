"""What tests install beside this Python on first use. Two tiers may ask at the same moment."""

import contextlib
import fcntl
import subprocess
import sys
from pathlib import Path


@contextlib.contextmanager
def own_folder(name):
    with Path(sys.prefix, f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Path(sys.prefix, name)


def package_folder(name, requirement):
    """Return a folder that holds the package without its dependencies."""
    with own_folder(name) as folder:
        if not (folder / requirement.split("==")[0]).exists():
            install = ["install", "--quiet", "--no-deps", "--target", folder, requirement]
            subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return str(folder)


def own_python(name, requirement):
    """Return the Python of an environment that holds the package, with the dependencies that it chooses."""
    with own_folder(name) as folder:
        python, done = folder / "bin" / "python", folder / requirement
        if not done.exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", requirement], check=True)
            done.touch()
    return python
