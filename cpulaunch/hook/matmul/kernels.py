"""The CPU kernels of `aten::mm` and `aten::addmm` that call oneDNN, and pass every other product on to torch's own.

They run below autograd, autocast and tracing, so those see the same operators as ever.
"""

from __future__ import annotations

import os
import threading
import warnings
from typing import Any, Callable

from .. import worker
from ..protocol import variable_against_onednn
from .shapes import LEAST_ROWS, Shapes, is_large

OPERATORS = "aten::mm", "aten::addmm"
# A kernel in Python costs each product about as much time as oneDNN saves on this many multiplications.
_COST_OF_A_CALL = 1 << 20
# The kernels are removed once they have cost this many calls more than they have saved: a few tenths of a second.
_MOST_WASTED_CALLS = 20_000


def hide_from_compiler(torch: Any, function: Callable[..., Any]) -> None:
    """Have `torch.compile` skip a function and all that it calls. `torch.compiler.disable` would import for seconds."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


class Kernels:
    """The two kernels. Creating them changes nothing, and raises an error if torch lacks something that they need."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._linear = torch.ops.mkldnn._linear_pointwise.default
        self._own_mm, self._own_addmm = (torch.library.get_kernel(name, "CPU").call_boxed for name in OPERATORS)
        self._plain_types = torch.Tensor, torch.nn.Parameter
        self._has_names = getattr(torch.Tensor, "has_names", lambda tensor: False)
        self._shapes = Shapes()
        self._saved = _MOST_WASTED_CALLS * _COST_OF_A_CALL
        self._is_checked = False
        self._removal = threading.Lock()  # The first thread to take it removes the kernels, and never releases it.
        self.is_wanted()
        for kernel in self._mm, self._addmm:
            hide_from_compiler(torch, kernel)

    def register(self) -> None:
        """Put the kernels in the place of torch's own."""
        library = self._torch.library
        self._library = library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that a kernel is overridden.
            for name, kernel in zip(OPERATORS, (self._mm, self._addmm)):
                self._library.impl(name, kernel, "CPU", with_keyset=True)
        # torch would otherwise refuse a kernel that the program registers later.
        library._impls.difference_update(self._library._op_impls)
        self._library._op_impls.clear()
        # These references keep the kernels alive for the calls that are under way when they are removed.
        self._registered = [library.get_kernel(name, "CPU") for name in OPERATORS]

    def _remove(self, report: Callable[[str], None], reason: str) -> None:
        if self._removal.acquire(blocking=False):
            self._library._destroy()
            report(f"torch's own kernels multiply its matrices from now on, since {reason}")

    def _mm(self, keys: Any, left: Any, right: Any) -> Any:
        product = self._product(left, right, None)
        return self._own_mm(keys, left, right) if product is None else product

    def _addmm(self, keys: Any, bias: Any, left: Any, right: Any, **factors: Any) -> Any:
        """Return `bias + left @ right`. torch passes `beta` and `alpha` only if they differ from its defaults."""
        product = None if factors else self._product(left, right, bias)
        return self._own_addmm(keys, bias, left, right, **factors) if product is None else product

    def _product(self, left: Any, right: Any, bias: Any) -> Any:
        """Return the product from oneDNN, or None if it is for torch's own kernel, which also reports bad input."""
        self._saved -= _COST_OF_A_CALL
        if self._saved < 0:
            self._remove(worker.note, "the program's products are too small to gain from oneDNN")
            return None
        if type(left) not in self._plain_types or type(right) not in self._plain_types:
            return None
        try:
            (rows, inputs), (depth, outputs) = left.shape, right.shape
        except ValueError:
            return None
        if not (is_large(rows, inputs, outputs) and inputs == depth and self._fits(left, right, bias)):
            return None
        is_transposed = right.stride() == (1, inputs)  # as the weight of a Linear is
        if not (is_transposed or (rows >= LEAST_ROWS and right.stride() == (outputs, 1))) or not self.is_wanted():
            return None
        padded = self._shapes.rows_for(rows, (inputs, outputs, is_transposed, bias is None))
        if not padded:
            return None
        if not self._is_checked and variable_against_onednn(os.environ):
            self._remove(worker.note, f"the program has set {variable_against_onednn(os.environ)}")
            return None
        try:
            product = self._checked_multiply(left, right, bias, padded)
        except (RuntimeError, TypeError) as error:
            if self._works(left, right, bias, padded):
                raise  # The error is the program's own, as from a signal handler that enforces a timeout.
            cause = str(error).partition("\n")[0]
            self._remove(worker.warn, f"oneDNN failed ({cause}); --matmul default turns it off")
            return None
        self._saved += rows * inputs * outputs
        return product

    def _fits(self, left: Any, right: Any, bias: Any) -> bool:
        """Tell whether oneDNN's linear operator means the same for these operands, and needs no costly copy."""
        float32 = self._torch.float32
        if left.dtype is not float32 or right.dtype is not float32 or left.stride(1) != 1:
            return False
        if self._has_names(left) or self._has_names(right):
            return False
        if bias is None:
            return True
        is_plain = type(bias) in self._plain_types and bias.dtype is float32 and not self._has_names(bias)
        return is_plain and bias.shape == right.shape[1:] and bias.stride() == (1,)

    def is_wanted(self) -> bool:
        """Tell whether the program's settings allow oneDNN. It can change them at any time."""
        native = self._torch._C
        return (
            native._get_mkldnn_enabled()
            and not native._get_deterministic_algorithms()
            and not native._get_mkldnn_deterministic()
            and native._get_fp32_precision_getter("mkldnn", "matmul") in ("none", "ieee")
        )

    def _works(self, *operands: Any) -> bool:
        """Tell whether a second try at a product succeeds."""
        try:
            self._checked_multiply(*operands)
        except (RuntimeError, TypeError):
            return False
        return True

    def _checked_multiply(self, left: Any, right: Any, bias: Any, padded: int) -> Any:
        if not self._is_checked:
            self._check(left)
        return self._multiply(left, right, bias, padded)

    def _multiply(self, left: Any, right: Any, bias: Any, padded: int) -> Any:
        rows = left.shape[0]
        if padded == rows:
            return self._linear(left, right.t(), bias, "none", [], "")
        left = self._torch.constant_pad_nd(left, (0, 0, 0, padded - rows))
        # A result must fill its storage, or safetensors refuses to save a model that holds it.
        return self._linear(left, right.t(), bias, "none", [], "")[:rows].clone()

    def _check(self, like: Any) -> None:
        """Raise an error unless oneDNN gets a small product exactly right, which takes all the bits of float32.

        This waits for the first large product, because threads that started any sooner could break a program's fork.
        """
        left = [[4097 + 8 * row + column for column in range(8)] for row in range(5)]
        weight = [[(3 * row + column) % 7 - 2 for column in range(8)] for row in range(6)]
        bias = list(range(6))
        expected = [[sum(x * w for x, w in zip(row, one)) + b for one, b in zip(weight, bias)] for row in left]
        right = like.new_tensor(weight).t()
        for layout in right, right.contiguous():
            if self._multiply(like.new_tensor(left), layout, like.new_tensor(bias), 6).tolist() != expected:
                raise RuntimeError("a test product was wrong")
        self._is_checked = True
