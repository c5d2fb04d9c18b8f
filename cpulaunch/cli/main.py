"""Pick the verb, run it, and turn every failure into one line and an exit status."""

import os
import signal
import sys
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module
from itertools import takewhile

import click
from click.shell_completion import shell_complete

from cpulaunch.cli.base import Invocation
from cpulaunch.cli.launch_options import compat
from cpulaunch.console import Console
from cpulaunch.errors import CpulaunchError, NotFoundError, ProgramError, UsageError
from cpulaunch.linux import signals

VERBS = "map", "topology", "doctor", "ps", "scale", "reload", "status", "bench", "tune", "redirect"
_COMPLETE = "_CPULAUNCH_COMPLETE"
_LAST_LINES = 20


def load(verb: str) -> click.Command:
    """Import a verb's command. Verbs load on demand because they bring `bench`, psutil or tarfile with them."""
    command: click.Command = import_module(f"cpulaunch.cli.{verb}").command
    return command


def run(arguments: list[str], caller: signals.CallerSignals, python: str | None) -> int:
    """Run the command line and return its exit status. This is no click group, as only the first word is a verb."""
    verb, name, rest = "launch", "cpulaunch", arguments[:]
    if arguments and arguments[0] in VERBS:
        verb = rest.pop(0)
        name = f"cpulaunch {verb}"
    try:
        if verb not in ("launch", "map") or _COMPLETE in os.environ:
            caller.release()
        if _COMPLETE in os.environ:
            return _complete()
        with load(verb).make_context(name, rest, obj=Invocation(caller, python)) as context:
            return int(context.command.invoke(context))
    except click.exceptions.Exit as request:
        return request.exit_code
    except click.ClickException as error:
        return _report(_from_click(error, name))
    except CpulaunchError as error:
        return _report(_with_verb_hint(error, arguments))
    except KeyboardInterrupt as interruption:  # `bench` raises it with another signal's number too.
        return 128 + int(interruption.args[0] if interruption.args else signal.SIGINT)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _report(CpulaunchError(str(error), "check the limits on processes, open files and disk space"))
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError):  # The write that failed has been reported.
                stream.flush()


def _report(error: CpulaunchError) -> int:
    console = Console()
    console.error(str(error))
    if isinstance(error, ProgramError):
        for line in error.output.strip().splitlines()[-_LAST_LINES:]:
            console.error(f"| {line[:300]}")
    return error.exit_code


def _from_click(error: click.ClickException, name: str) -> UsageError:
    hint = f"see {name} --help"
    if isinstance(error, click.NoSuchOption):
        if error.ctx and error.option_name.startswith("--"):  # click's own suggestions leave out the short flags.
            flags = [flag for param in error.ctx.command.get_params(error.ctx) for flag in param.opts if flag[0] == "-"]
            if close := get_close_matches(error.option_name, flags):
                hint = f"did you mean {' or '.join(close)}?"
        return compat.refusal(error.option_name) or UsageError(f"no such option: {error.option_name}", hint)
    message = " ".join(error.format_message().split()).rstrip(".")
    has_remedy = "; " in message
    return UsageError(message[:1].lower() + message[1:], "" if has_remedy else hint)


def _with_verb_hint(error: CpulaunchError, arguments: list[str]) -> CpulaunchError:
    if isinstance(error, UsageError) and "add --dry-run" in error.hint:
        for verb in "topology", "doctor":
            if verb in arguments:
                return UsageError(f"the verb {verb} must come first", f"write `cpulaunch {verb}` and then its options")
    if not isinstance(error, NotFoundError):
        return error
    for word in takewhile(lambda word: word != "--", arguments):
        close = get_close_matches(word, VERBS, n=1, cutoff=0.8)
        if close and error.message.endswith(repr(word)):
            return NotFoundError(error.message, f"for the verb, begin with `cpulaunch {close[0]}`")
    return error


def _complete() -> int:
    options = [param for param in load("launch").params if isinstance(param, click.Option)]
    group = click.Group("cpulaunch", {verb: load(verb) for verb in VERBS}, params=options)
    return shell_complete(group, {}, "cpulaunch", _COMPLETE, os.environ[_COMPLETE])
