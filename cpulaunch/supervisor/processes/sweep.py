"""The end of a launch: stop what the workers left behind, and deliver the rest of the output."""

import os
import signal
import time
from collections.abc import Callable
from math import inf

from cpulaunch.core.supervision import POLL, State
from cpulaunch.linux import signals
from cpulaunch.linux.loop import Loop
from cpulaunch.supervisor.output.output import Output
from cpulaunch.supervisor.processes.descendants import Descendants

_LEFTOVER_GRACE = 2.0
_STALLED_READER = 2.0


def end_leftovers(state: State, descendants: Descendants, signalled: set[int], loop: Loop, output: Output) -> None:
    """Send TERM to the descendants that were not `signalled` already, and KILL to any that outlast a short grace."""
    deadline = time.monotonic() + min(_LEFTOVER_GRACE, state.policy.short_grace)
    if os.isatty(0):  # The program behind a wrapper on the terminal hears of the stop only now.
        deadline = max(deadline, min(state.stop_deadline or 0.0, time.monotonic() + state.policy.short_grace))
    while survivors := descendants.survivors():
        if time.monotonic() >= deadline + _LEFTOVER_GRACE:
            break
        for pid in survivors:
            if time.monotonic() >= deadline:
                signals.send(pid, signal.SIGKILL)
            elif pid not in signalled:
                signals.send(pid, signal.SIGTERM)
        signalled.update(survivors)
        loop.wait(POLL)
        output.resume()
    for pid in survivors:
        output.console.warn(f"process {pid} survives the launch, because it cannot be killed from here")


def deliver_output(current_state: Callable[[], State], loop: Loop, output: Output) -> None:
    """Write out what is still queued. A pager may take its time, but a stalled reader does not block a stop."""
    output.finish()
    began = time.monotonic()
    while output.backlog:
        state = current_state()  # A stop may be requested while the reader is waited for.
        if state.stop_requested:
            last_progress = min(output.last_progress, state.stop_deadline or inf)
            if time.monotonic() >= max(began, last_progress) + _STALLED_READER:
                output.give_up()
                return
        loop.wait(POLL)
