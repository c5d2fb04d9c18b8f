"""`cpulaunch reload`."""

from cpulaunch.cli import running, types
from cpulaunch.cli.base import Command, Option, Values
from cpulaunch.errors import ParseError


def run(values: Values) -> int:
    """Replace every worker of a running launch in turn, such as to load a new model, and wait until that is done.

    If a new worker does not become ready, the old ones keep running and the exit status is 125. Ctrl-C cancels the
    reload, and so does a newer reload.
    """
    # A launch of a version that knows no variables then refuses, and does not reload without them.
    ask = "reload-with-env" if values["env"] else "reload"
    return running.change(values["pid"], {"ask": ask, "env": dict(values["env"])})


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:  # The text is not shown, since it may be a secret.
        raise ParseError("that sets no variable", "write it as NAME=VALUE")
    return name, value


_ENV_HELP = "Set this environment variable in the new workers. It stays set if the reload succeeds. Repeatable."
command = Command(
    "reload",
    run,
    [
        running.pid_option(),
        Option("--env", type=types.Parsed("name=value", _assignment), multiple=True, help=_ENV_HELP),
    ],
)
