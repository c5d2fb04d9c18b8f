"""Give a forked worker random numbers of its own. Python's `random` sees to that by itself."""

from __future__ import annotations

import os
import sys

_given: dict[str, object] = {}


def _numpy_state() -> object:
    state = sys.modules["numpy.random"].get_state(legacy=False)["state"]
    return bytes(state.get("key", b"")), state.get("pos")


def _renew_untouched() -> None:
    """A seed that the program has set stays."""
    if "numpy.random" in _given and _given["numpy.random"] in (None, _numpy_state()):
        sys.modules["numpy.random"].seed()
        _given["numpy.random"] = _numpy_state()
    if "torch" in _given:
        generator = sys.modules["torch"].default_generator
        if _given["torch"] in (None, generator.initial_seed()):
            _given["torch"] = generator.seed()


def renew() -> None:
    """The worker's own children need it too: without a template, each might have imported the library for itself."""
    _given.update({name: None for name in ("numpy.random", "torch") if name in sys.modules})
    _renew_untouched()
    os.register_at_fork(after_in_child=_renew_untouched)
