"""Follow the path by which the caller came to its folder, such as a link `current` that each release moves."""

import contextlib
import os

from cpulaunch.errors import CpulaunchError


class WorkingFolder:
    """The launcher's own folder, which every worker inherits."""

    def __init__(self) -> None:
        self._earlier: str | None = None
        self.path = "."
        with contextlib.suppress(KeyError, OSError):  # Only a shell sets PWD, and it may be out of date.
            if os.path.isabs(os.environ["PWD"]) and os.path.samefile(os.environ["PWD"], "."):
                self.path = os.environ["PWD"]

    def real_path(self) -> str:
        """Return the present folder, with its links resolved."""
        try:
            return os.getcwd()
        except FileNotFoundError:  # It has been deleted.
            return self.path

    def enter_anew(self) -> str:
        """Change to the folder to which the path leads now, and return it."""
        self._earlier = None
        with contextlib.suppress(FileNotFoundError):  # The old release has been deleted.
            self._earlier = os.getcwd()
        try:
            os.chdir(self.path)
            return os.getcwd()
        except OSError as error:
            raise CpulaunchError(
                f"cannot enter {self.path!r}: {error.strerror}",
                "check that the folder, or the link to it, exists and can be entered",
            ) from None

    def go_back(self) -> None:
        """Return to the folder from before a reload that has failed, so that restarts run the release that works."""
        with contextlib.suppress(OSError):  # It has been deleted, so the new one is all there is.
            os.chdir(self._earlier or ".")
