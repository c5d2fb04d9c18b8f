"""`--hide-other-cpus`: preload native/hide_cpus.c, which takes the count from the worker's own variables."""

import os
from collections.abc import Iterable, Iterator, Mapping

from cpulaunch.core.model import Note
from cpulaunch.jobs.libraries.native_library import NativeLibrary

LIBRARY = NativeLibrary("--hide-other-cpus", "hide_cpus")

_OWN_COUNT = "set its thread count yourself: --expand fills in {threads}"


def notes(programs: Iterable[str], environ: Mapping[str, str]) -> Iterator[Note]:
    if os.uname().machine.startswith(("aarch64", "arm")):
        message = f"on Arm, {LIBRARY.flag} does not size the pool of a native ONNX Runtime"
        yield Note("arm-not-hidden", message, _OWN_COUNT)
    for message in LIBRARY.unreached(programs, environ):
        yield Note("cpus-not-hidden", message, _OWN_COUNT, warning=True)
