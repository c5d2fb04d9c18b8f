import contextlib
import os
import signal
import sys

import pytest

from tests.support.running import Launch
from tests.support.service import Service

for name in [name for name in os.environ if name.startswith(("CPULAUNCH_", "OMP_", "MKL_", "KMP_", "GOMP_"))]:
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each of a thousand launches would compile the package.
# A background job or nohup ignores these, and every launch would inherit that.
for number in signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]


def pytest_collection_modifyitems(config, items):
    """Deselect the `thorough` tests unless THOROUGH is set. A skip would fail in CI."""
    if not os.environ.get("THOROUGH"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI a missing tool is a failure: a skipped test protects nothing."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture
def two_cpus():
    """Narrow the test to one CPU of each of two cores, so that every machine looks alike."""
    import cpulaunch

    before = os.sched_getaffinity(0)
    try:
        plan = cpulaunch.plan(2, ncores_per_instance=1)
    except cpulaunch.CpulaunchError:
        pytest.skip("needs two physical cores")
    cpus = [min(worker.cpus) for worker in plan.workers]
    os.sched_setaffinity(0, cpus)
    yield cpus
    os.sched_setaffinity(0, before)


@pytest.fixture
def launch():
    """Start launches that are ended, with all that they started, when the test is over."""
    started = []

    def start(*arguments, **details):
        started.append(Launch(arguments, **details))
        return started[-1]

    yield start
    for one in started:
        one.close()


@pytest.fixture
def service(tmp_path):
    """Like `launch`, for a server whose model the test can swap."""
    with contextlib.ExitStack() as started:
        yield lambda *options, **details: started.enter_context(
            contextlib.closing(Service(tmp_path, *options, **details))
        )
