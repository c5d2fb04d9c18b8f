"""A worker for tests. Its arguments are steps, done in order; it tells what happens in lines of JSON."""

import json
import os
import signal
import sys
import threading

RANK = int(os.environ.get("CPULAUNCH_WORKER_RANK", "-1"))
ECHOED = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2
LEAVE = signal.SIGRTMIN  # comes after any other signal that is pending


def say(event, **facts):
    os.write(1, json.dumps({"event": event, "rank": RANK, "pid": os.getpid(), **facts}).encode() + b"\n")


def placement():
    return {"cpus": sorted(os.sched_getaffinity(0)), "threads": int(os.environ.get("OMP_NUM_THREADS") or 0)}


def report():
    policy = None
    if os.path.exists("/proc/self/numa_maps"):
        with open("/proc/self/numa_maps") as maps:
            policy = maps.readline().split()[1]
    # Few variables, so that the line is short enough for a pipe to keep it whole.
    wanted = os.environ.get("REPORT", "").split()
    say(
        "report", **placement(), memory=policy, parent=os.getppid(), env={name: os.environ.get(name) for name in wanted}
    )


def serve(leave_on):
    """Echo every signal, and leave with status 0 on one of `leave_on`."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {*ECHOED, LEAVE})
    say("ready", **placement())
    while (number := signal.sigwait({*ECHOED, LEAVE})) != LEAVE:
        say("signal", name=signal.Signals(number).name)
        if number in leave_on:
            return


def helper(daemon):
    """Leave a sleeping descendant, as a child or as a double-forked daemon that ignores TERM."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        if daemon:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if os.fork():
                os._exit(0)
        say("helper")
        os.write(writer, b".")
        threading.Event().wait(600)
        os._exit(0)
    os.read(reader, 1)


def thread(cpus):
    """Start a named thread that pins itself to `cpus`, if any, as ONNX Runtime's do."""
    pinned = threading.Event()

    def body():
        signal.pthread_sigmask(signal.SIG_BLOCK, {*ECHOED, LEAVE})
        with open("/proc/thread-self/comm", "w") as name:
            name.write("wanderer")
        if cpus:
            os.sched_setaffinity(0, cpus)
        say("thread", id=threading.get_native_id(), **placement())
        pinned.set()
        threading.Event().wait()

    threading.Thread(target=body, daemon=True).start()
    pinned.wait()


STEPS = {
    "report": lambda _: report(),
    "serve": lambda _: serve({signal.SIGTERM, signal.SIGINT}),
    "stubborn": lambda _: serve(()),
    "child": lambda _: helper(daemon=False),
    "daemon": lambda _: helper(daemon=True),
    "thread": lambda cpus: thread([int(cpu) for cpu in cpus.split(",") if cpu]),
    "exit": lambda status: sys.exit(int(status)),
}

if __name__ == "__main__":
    for argument in sys.argv[1:]:  # step, step=value, or either with @rank for that rank alone
        step, _, only = argument.partition("@")
        name, _, value = step.partition("=")
        if only in ("", str(RANK)):
            STEPS[name](value)
