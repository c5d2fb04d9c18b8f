"""Register the kernels once the program has a large weight, so that a small model never pays for them."""

from __future__ import annotations

import os
import threading
from typing import Any

from .. import worker
from ..protocol import variable_against_onednn
from .kernels import OPERATORS, Kernels, hide_from_compiler

_LARGE_WEIGHT = 1 << 17  # elements


def _has_own_kernel(torch: Any, operator: str) -> bool:
    """Tell whether the program or one of its libraries has replaced torch's CPU kernel of an operator."""
    return "\nCPU (inactive)" in torch._C._dispatch_dump(operator)


def _activate(torch: Any) -> None:
    """Register the kernels, unless the program has asked for something that they would undo."""
    if variable_against_onednn(os.environ) or any(_has_own_kernel(torch, name) for name in OPERATORS):
        return
    kernels = Kernels(torch)
    kernels.register()
    if kernels.is_wanted():
        worker.note("oneDNN multiplies torch's large float32 matrices; --matmul default leaves them to torch")


def _watch_weights(torch: Any) -> None:
    """Have torch report each parameter that a module is given, and act on the first large matrix."""
    has_parts = hasattr(torch.library, "get_kernel") if hasattr(torch, "library") else False
    if not (has_parts and torch.backends.mkldnn.is_available()):
        return
    first = threading.Lock()  # The first thread to take it activates the kernels, and never releases it.
    tables = torch.nn.Embedding, torch.nn.EmbeddingBag  # Their weights are looked up, not multiplied.

    def on_parameter(module: Any, name: str, weight: Any) -> None:
        if first.locked() or type(weight) is not torch.nn.Parameter or isinstance(module, tables):
            return
        is_large = weight.dim() == 2 and weight.numel() >= _LARGE_WEIGHT and weight.dtype is torch.float32
        if is_large and (weight.is_cpu or weight.is_meta) and first.acquire(blocking=False):
            try:
                _activate(torch)
            except Exception as error:
                worker.warn(f"cannot use oneDNN in this torch ({error!r}); --matmul default turns oneDNN off")

    hide_from_compiler(torch, on_parameter)
    torch.nn.modules.module.register_module_parameter_registration_hook(on_parameter)


PATCHES = {"torch": _watch_weights}
