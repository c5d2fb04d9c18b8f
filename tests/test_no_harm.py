"""Ordinary programs do the same under the launcher as alone: the same output, status and answer to TERM.

Each prints `up` and waits for a line on stdin, so that one run can end by itself and another by a signal.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.running import CPULAUNCH, PATIENCE, Transcript, require, until

GRACEFUL = """
import os, select, signal, sys, time
def stop(*_):
    time.sleep(0.05)
    print("drained", finish(), flush=True)
    os._exit(7)
def finish():
    return "nothing"
def wait():
    signal.signal(signal.SIGTERM, stop)
    print("up", flush=True)
    while not select.select([0], [], [], 0.2)[0]:  # A handler runs only once a blocking call has returned.
        pass
    print("read", sys.stdin.readline().strip(), finish(), flush=True)
"""
PYTHON = sys.executable, "-c"
SERVER = *PYTHON, GRACEFUL + "wait()"
PROGRAMS = {
    "Python with no handler": (*PYTHON, "print('up', flush=True); raise SystemExit(len(input()))"),
    "a handler": SERVER,
    "threads": (
        *PYTHON,
        GRACEFUL
        + """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(16)
def finish():
    return sum(pool.map(lambda size: len(bytes(size << 16)), range(64)))
wait()""",
    ),
    "a fork": (
        *PYTHON,
        GRACEFUL
        + """
reader, writer = os.pipe()
if not (child := os.fork()):
    os._exit(len(os.read(reader, 10)))
def finish():
    os.write(writer, b"job")
    return os.waitpid(child, 0)[1]
wait()""",
    ),
    "a process pool": (
        *PYTHON,
        GRACEFUL
        + """
from concurrent.futures import ProcessPoolExecutor
pool = ProcessPoolExecutor(2)
pool.submit(abs, 0).result()
def finish():
    with pool:
        return sum(pool.map(abs, range(-9, 0)))
wait()""",
    ),
    "a subprocess": (
        *PYTHON,
        GRACEFUL
        + """
import subprocess
model = subprocess.Popen(["tr", "a-z", "A-Z"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
def finish():
    return model.communicate(b"answer")[0]
wait()""",
    ),
    "asyncio": (
        *PYTHON,
        """
import asyncio, signal
async def main():
    loop, done = asyncio.get_running_loop(), asyncio.Queue()
    loop.add_signal_handler(signal.SIGTERM, done.put_nowait, "signal")
    loop.add_reader(0, done.put_nowait, "input")
    async with await asyncio.start_server(print, "127.0.0.1", 0):
        print("up", flush=True)
        print(await done.get())
asyncio.run(main())""",
    ),
    "a shell that execs": ("sh", "-c", 'exec "$@"', "sh", *SERVER),
    "a shell that forwards": ("bash", "-c", 'trap "kill \\$!" TERM; "$@" <&0 & wait $! || wait $!', "bash", *SERVER),
    "env and nice": ("env", "A=1", "nice", *SERVER),
    "timeout": ("timeout", "--foreground", "600", *SERVER),
    "tini": ("tini", "-s", "--", *SERVER),
    "a shell script": ("sh", "-c", "trap 'echo bye; exit 5' TERM; echo up; read line; echo $line"),
    "Perl": ("perl", "-e", '$| = 1; $SIG{TERM} = sub { print "bye\\n"; exit 6 }; print "up\\n"; print scalar <STDIN>'),
    "a C program": ("sh", "-c", "echo up; exec head -n 1"),
}
LAUNCHERS = {"in place": ["-q", "--"], "supervised": ["-q", "--supervise", "--"]}


def asleep(pid):
    """Whether a program has begun to wait. Interpreters miss a signal that comes just before a blocking call."""
    with contextlib.suppress(psutil.NoSuchProcess):
        tree = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return all(member.status() in (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE) for member in tree)


def outcome(command, ending):
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )
    with process:
        try:
            transcript = Transcript(process.stdout.fileno())
            transcript.expect("^up\n")
            if ending == "TERM":
                until(lambda: asleep(process.pid), "the program to wait")
                process.terminate()
            else:
                os.write(process.stdin.fileno(), b"hello\n")
            transcript.drain()
            status = process.wait(PATIENCE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    output = re.sub(r"cpulaunch: worker 0 exited with status \d+\n", "", transcript.text)
    return output, 128 - status if status < 0 else status


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["input", "TERM"])
@pytest.mark.parametrize("command", PROGRAMS.values(), ids=PROGRAMS)
def test_the_launcher_changes_no_output_or_status(command, ending):
    require(command[0])
    alone = outcome(command, ending)
    assert "Traceback" not in alone[0]
    for options in LAUNCHERS.values():
        assert outcome([CPULAUNCH, *options, *command], ending) == alone
