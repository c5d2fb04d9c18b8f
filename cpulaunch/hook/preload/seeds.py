"""Give a forked worker random numbers of its own, except from a generator that has been given a seed."""

from __future__ import annotations

import functools
import os
import random
import sys
from typing import Any


class _Generators:
    """Tracks the random generators that the template's imports make, and reseeds the unseeded ones in a worker."""

    def __init__(self) -> None:
        self._in_template = True
        self._python: dict[int, tuple[random.Random, bool]] = {}  # each with whether it was given a seed
        self._main_state: Any = None
        self._numpy_is_unseeded = False
        self._torch_default_seed = None

    def watch_python(self, module: Any) -> None:
        original = module.Random.seed

        @functools.wraps(original)
        def seed(generator: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> None:
            original(generator, a, *args, **kwargs)
            if self._in_template:
                self._python[id(generator)] = generator, a is not None

        module.Random.seed = seed
        module.seed = module._inst.seed
        module.seed()

    def watch_numpy(self, module: Any) -> None:
        original = module.seed

        @functools.wraps(original)
        def watched(seed: Any = None) -> None:
            original(seed)
            self._numpy_is_unseeded = seed is None

        if self._in_template:
            module.seed, self._numpy_is_unseeded = watched, True

    def watch_torch(self, module: Any) -> None:
        if self._in_template:
            self._torch_default_seed = module.initial_seed()

    def before_forks(self) -> None:
        """Stop tracking, and save the main generator's state, since Python reseeds it in every child."""
        self._in_template, self._main_state = False, random.getstate()

    def renew(self) -> None:
        random.setstate(self._main_state)
        for generator, has_seed in self._python.values():
            if not has_seed:
                generator.seed()
        self._renew_libraries()
        # Without a template, each of the worker's own children might have imported them for itself.
        os.register_at_fork(after_in_child=self._renew_libraries)

    def _renew_libraries(self) -> None:
        if self._numpy_is_unseeded:
            sys.modules["numpy.random"].seed()
        if self._torch_default_seed and self._torch_default_seed == sys.modules["torch"].initial_seed():
            self._torch_default_seed = sys.modules["torch"].default_generator.seed()


generators = _Generators()
PATCHES = {"random": generators.watch_python, "numpy.random": generators.watch_numpy, "torch": generators.watch_torch}
