"""Decide `--matmul` and `--huge-pages`: the two speed-ups that a worker gets beyond being pinned."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cpulaunch.core.model import Machine
from cpulaunch.hook.protocol import variable_against_onednn
from cpulaunch.jobs.libraries.malloc_and_openmp import ALLOCATOR_NAMES
from cpulaunch.jobs.settings import Settings

# oneDNN needs all of these for its AVX-512 code.
_AVX512 = frozenset({"avx512f", "avx512bw", "avx512dq", "avx512vl"})
_TUNABLE = "glibc.malloc.hugetlb"
_FIRST_GLIBC_WITH_TUNABLE = 2, 35


class Decision(NamedTuple):
    """Whether the workers get a speed-up, and why."""

    is_on: bool
    reason: str


def onednn(machine: Machine, settings: Settings, environ: Mapping[str, str]) -> Decision:
    """Decide whether the hook sends torch's large matrix products to oneDNN."""
    wanted = settings.environment.matmul
    if settings.plain or settings.environment.no_python_hook:
        return Decision(False, "--plain" if settings.plain else "--no-python-hook")
    if wanted == "default":
        return Decision(False, "--matmul default")
    if name := variable_against_onednn(environ):
        return Decision(False, f"{name} is set")
    if wanted == "onednn":
        return Decision(True, "--matmul onednn")
    if machine.vendor == "AuthenticAMD" and machine.flags >= _AVX512:
        return Decision(True, "an AMD CPU with AVX-512")
    return Decision(False, "auto takes oneDNN only on AMD with AVX-512")


def huge_pages(machine: Machine, settings: Settings, environ: Mapping[str, str]) -> Decision:
    """Decide whether the launcher has glibc's malloc ask for transparent huge pages."""
    allocator, preloaded = settings.environment.memory_allocator, environ.get("LD_PRELOAD", "")
    mode = machine.huge_pages or "unknown"
    obstacles = (
        (settings.plain, "--plain"),
        (settings.environment.huge_pages == "off", "--huge-pages off"),
        (allocator not in ("auto", "keep"), f"--memory-allocator {allocator}"),
        (any(name in preloaded for name in ALLOCATOR_NAMES), "LD_PRELOAD has another allocator"),
        (f"{_TUNABLE}=" in environ.get("GLIBC_TUNABLES", ""), "GLIBC_TUNABLES decides"),
        # The kernel copies shared small pages when it joins them into a huge one.
        (settings.program.preload, "--preload shares small pages"),
        (mode != "madvise", f"the kernel's mode is {mode if mode in ('always', 'never') else 'unknown'}"),
        (not settings.sysroot and _glibc_version() < _FIRST_GLIBC_WITH_TUNABLE, "it takes glibc 2.35 or later"),
    )
    reason = next((reason for applies, reason in obstacles if applies), None)
    return Decision(False, reason) if reason else Decision(True, "the kernel's mode is madvise")


def huge_page_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that turns huge pages on, with the tunables of `environ` kept."""
    return {"GLIBC_TUNABLES": ":".join(filter(None, [f"{_TUNABLE}=1", environ.get("GLIBC_TUNABLES")]))}


def _glibc_version() -> tuple[int, ...]:
    """Return the release of this process's glibc, or nothing under another C library."""
    try:
        return tuple(map(int, re.findall(r"\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")[:2]))
    except (ValueError, OSError):
        return ()


def decide(machine: Machine, settings: Settings, environ: Mapping[str, str]) -> dict[str, Decision]:
    """Return both decisions, by their names in JSON."""
    return {"onednn": onednn(machine, settings, environ), "huge_pages": huge_pages(machine, settings, environ)}


def document(decisions: Mapping[str, Decision]) -> dict[str, dict[str, object]]:
    return {name: {"on": one.is_on, "reason": one.reason} for name, one in decisions.items()}


def rows(decisions: Mapping[str, Decision]) -> Iterator[tuple[str, str]]:
    """Yield a label and a description for each decision, as `--dry-run` and `doctor` show them."""
    matmul, pages = decisions["onednn"], decisions["huge_pages"]
    library = "oneDNN for torch's large float32 products" if matmul.is_on else "left to torch"
    yield "matmul", f"{library} ({matmul.reason})"
    yield "huge pages", f"{'malloc asks for them' if pages.is_on else 'left as they are'} ({pages.reason})"
