"""Every failure that cpulaunch reports: a cause, a remedy and an exit code."""


class CpulaunchError(Exception):
    """The launcher itself failed."""

    exit_code = 125

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message


class UsageError(CpulaunchError):
    """The request is malformed or cannot fit."""

    exit_code = 2


class ParseError(UsageError):
    """Text is not in the expected format."""


class LimitError(UsageError):
    """A number or a file is past one of the launcher's limits."""


class ProgramError(CpulaunchError):
    """The user's program failed at something. `output` is what it printed, or what else is known."""

    def __init__(self, message: str, hint: str = "", output: str = "") -> None:
        super().__init__(message, hint)
        self.output = output


class TrialError(ProgramError):
    """A benchmark trial gave no measurement."""

    fits: int | None = None  # the most workers that memory may hold, if that was why


class NotExecutableError(CpulaunchError):
    """The command exists but cannot be run."""

    exit_code = 126


class NotFoundError(CpulaunchError):
    """The command does not exist."""

    exit_code = 127
