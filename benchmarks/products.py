"""The rate of large float32 products on one core: torch under cpulaunch, against each library called directly.

The arms take turns in one worker. The last rows show what oneDNN would make of `bmm` and attention, a head at a time.
"""

import argparse
import os
import shlex
import statistics
import sys
import time
from collections.abc import Callable

SHAPES = (128, 768, 3072), (4096, 384, 1536), (2048, 2048, 2048)  # rows, inputs, outputs
HEADS = (6, 257, 64), (6, 1500, 64)  # heads, tokens, width
Arms = dict[str, Callable[[], object]]


def compare(title: str, arms: Arms, operations: int, rounds: int) -> None:
    """Print each arm's median rate, and the first arm's as a share of the best of the others."""
    rates: dict[str, list[float]] = {name: [] for name in arms}
    for _ in range(1 + rounds):
        for name, arm in arms.items():
            began = time.thread_time()
            arm()
            rates[name].append(operations / (time.thread_time() - began) / 1e9)
    medians = {name: statistics.median(values[1:]) for name, values in rates.items()}
    ours, *others = medians.values()
    cells = ", ".join(f"{name} {rate:.0f}" for name, rate in medians.items())
    print(f"{title}: {ours / max(others):.2f} of the best other; GFLOP/s: {cells}", flush=True)


def products(rows: int, inputs: int, outputs: int) -> Arms:
    import torch

    layer, x, out = torch.nn.Linear(inputs, outputs, bias=False), torch.rand(rows, inputs), torch.empty(rows, outputs)
    weight, onednn = layer.weight.detach(), torch.ops.mkldnn
    packed = onednn._reorder_linear_weight(weight, rows)
    return {
        "cpulaunch": lambda: layer(x),
        "MKL": lambda: torch.mm(x, weight.t(), out=out),  # The hook leaves a product with `out` alone.
        "oneDNN": lambda: onednn._linear_pointwise(x, weight, None, "none", [], ""),
        "oneDNN with packed weights": lambda: onednn._linear_pointwise(x, packed, None, "none", [], ""),
        "numpy's OpenBLAS": lambda: x.numpy() @ weight.numpy().T,
    }


def batched(heads: int, tokens: int, width: int) -> tuple[Arms, Arms]:
    """Return the arms for `bmm`, and those for attention."""
    import torch

    def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")

    def attend(head: int) -> torch.Tensor:
        return linear(linear(query[head] * width**-0.5, key[head]).softmax(-1), value[head].t())

    query, key, value = torch.rand(3, heads, tokens, width)
    return {
        "cpulaunch": lambda: torch.bmm(query, key.mT),
        "oneDNN": lambda: torch.stack(list(map(linear, query, key))),
    }, {
        "cpulaunch": lambda: torch.nn.functional.scaled_dot_product_attention(query[None], key[None], value[None]),
        "oneDNN": lambda: torch.stack(list(map(attend, range(heads)))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--options", default="", help="launch the worker with these")
    args = parser.parse_args()
    if "CPULAUNCH_WORKER_RANK" not in os.environ:
        launcher = ["cpulaunch", "-n1", "--ncores-per-instance=1", *shlex.split(args.options)]
        os.execvp("cpulaunch", [*launcher, "--", sys.executable, *sys.argv])
    import torch

    torch.set_grad_enabled(False)
    for rows, inputs, outputs in SHAPES:
        compare(
            f"{rows} x {inputs} x {outputs}", products(rows, inputs, outputs), 2 * rows * inputs * outputs, args.rounds
        )
    for heads, tokens, width in HEADS:
        (bmm, attention), operations = batched(heads, tokens, width), 2 * heads * tokens * tokens * width
        compare(f"bmm, {heads} heads of {tokens} tokens", bmm, operations, args.rounds)
        compare(f"attention, {heads} heads of {tokens} tokens", attention, 2 * operations, args.rounds)


if __name__ == "__main__":
    main()
