"""The end of a launch: stop what the workers left behind, and deliver the rest of the output."""

import os
import signal
import time

from cpulaunch.core.supervision import POLL, State
from cpulaunch.linux import signals
from cpulaunch.linux.loop import Loop
from cpulaunch.supervisor.output.output import Output
from cpulaunch.supervisor.processes.descendants import Descendants

_LEFTOVER_GRACE = 2.0
_STALLED_READER = 2.0
_FLUSH_INTERVAL = 0.25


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


def deliver_output(state: State, loop: Loop, output: Output) -> None:
    """Write out what is still queued. A pager may take its time, but a stalled reader does not block a stop."""
    output.finish()
    began = time.monotonic()
    # After a failure the reader gets longer, because the end of the output says what went wrong.
    patience = _STALLED_READER if state.stop_requested else _STALLED_READER + state.policy.short_grace
    while output.backlog:
        if state.stop_deadline is not None:
            last_progress = max(began, min(output.last_progress, state.stop_deadline))
            if time.monotonic() >= last_progress + patience:
                output.console.error(f"dropped {output.backlog:,} bytes of output that nobody read")
                return
        loop.wait(_FLUSH_INTERVAL)
