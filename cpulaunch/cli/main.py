"""Pick the verb, run it, and turn every failure into one line and an exit status."""

import contextlib
import os
import signal
import sys
from importlib import import_module

import click

from cpulaunch.cli.base import Invocation
from cpulaunch.errors import CpulaunchError, NotFoundError, TrialError, UsageError
from cpulaunch.runtime import signals
from cpulaunch.runtime.console import Console

VERBS = "topology", "doctor", "ps", "scale", "bench", "tune", "redirect"
_COMPLETE = "_CPULAUNCH_COMPLETE"
_LAST_LINES = 20


def load(verb: str) -> click.Command:
    command: click.Command = import_module(f"cpulaunch.cli.{verb}").command
    return command


def run(arguments: list[str], inherited: signals.Inherited, python: str | None) -> int:
    """Return the exit status. Only the first word can be a verb, which is why this is no click group."""
    verb = arguments[0] if arguments and arguments[0] in VERBS else None
    name = f"cpulaunch {verb}" if verb else "cpulaunch"
    try:
        if verb or _COMPLETE in os.environ:
            inherited.release()
        if _COMPLETE in os.environ:
            return _complete()
        if arguments[:1] == ["-n"]:  # click loads difflib for any short option, which adds 5% to a launch
            arguments = ["--ninstances", *arguments[1:]]
        command = load(verb or "launch")
        with command.make_context(name, arguments[bool(verb) :], obj=Invocation(inherited, python)) as context:
            return int(command.invoke(context))
    except click.exceptions.Exit as request:
        return request.exit_code
    except click.ClickException as error:
        return _report(_from_click(error, name))
    except CpulaunchError as error:
        return _report(_with_verb_hint(error, arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _report(CpulaunchError(str(error), "check the limits on processes, open files and disk space"))
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError):
                stream.flush()


def _report(error: CpulaunchError) -> int:
    console = Console()
    console.error(str(error))
    for line in error.output.strip().splitlines()[-_LAST_LINES:] if isinstance(error, TrialError) else ():
        console.error(f"| {line[:300]}")
    return error.exit_code


def _from_click(error: click.ClickException, name: str) -> UsageError:
    from cpulaunch.cli import compat

    if isinstance(error, click.NoSuchOption):
        if refusal := compat.refusal(error.option_name):
            return refusal
        close = " or ".join(error.possibilities or ())
        return UsageError(
            f"no such option: {error.option_name}", f"did you mean {close}?" if close else f"see {name} --help"
        )
    message = " ".join(error.format_message().split()).rstrip(".")
    return UsageError(message[:1].lower() + message[1:], "" if "; " in message else f"see {name} --help")


def _with_verb_hint(error: CpulaunchError, arguments: list[str]) -> CpulaunchError:
    if isinstance(error, NotFoundError):
        from difflib import get_close_matches

        for word in arguments[: [*arguments, "--"].index("--")]:
            if error.message.endswith(repr(word)) and (close := get_close_matches(word, VERBS, 1, 0.8)):
                return NotFoundError(error.message, f"for the verb, begin with `cpulaunch {close[0]}`")
    return error


def _complete() -> int:
    from click.shell_completion import shell_complete

    options = [param for param in load("launch").params if isinstance(param, click.Option)]
    group = click.Group("cpulaunch", {verb: load(verb) for verb in VERBS}, params=options, add_help_option=False)
    return shell_complete(group, {}, "cpulaunch", _COMPLETE, os.environ[_COMPLETE])
