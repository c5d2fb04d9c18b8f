"""The entry point of `cpulaunch` and of `python -m cpulaunch`."""

import gc
import os
import sys


def main(python: str | None = None) -> None:
    """Run the command line. `python` is the interpreter for scripts, if not the one on PATH."""
    if not sys.platform.startswith("linux"):
        sys.stderr.write(f"cpulaunch: this is {sys.platform}, and only Linux is supported; use a Linux container\n")
        sys.exit(125)
    from cpulaunch.runtime import signals

    inherited = signals.hold()
    gc.set_threshold(50_000)  # Importing makes many objects and no garbage.
    while (placeholder := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # A closed standard stream must not be mistaken for one of the launcher's own descriptors.
    os.close(placeholder)

    from cpulaunch.cli.main import run

    # Tearing the interpreter down would take longer than planning and starting the workers did.
    os._exit(run(sys.argv[1:], inherited, python))


if __name__ == "__main__":
    main(sys.executable)
