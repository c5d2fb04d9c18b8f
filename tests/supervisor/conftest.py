import pytest

from tests.support.running import WORKER


@pytest.fixture(params=["exec", pytest.param("fork", marks=pytest.mark.slow)])
def either_start(request, monkeypatch, tmp_path_factory):
    """Run a test with ordinary workers, and again with those of --preload. Return whether they are forked."""
    before = list(WORKER)
    if request.param == "fork":
        monkeypatch.setenv("CPULAUNCH_PRELOAD", "1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        WORKER.remove("-S")  # It hides the hook.
    yield request.param == "fork"
    WORKER[:] = before
