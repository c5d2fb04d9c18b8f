"""A program that knows nothing of cpulaunch: it uses the libraries that its arguments name, and reports their pools."""

import json
import os
import sys

kept = []


def threads():
    return [int(name) for name in os.listdir("/proc/self/task")]


def field(number, payload):
    """Encode one short, length-delimited protobuf field."""
    return bytes([number << 3 | 2, len(payload)]) + payload


def relu_model():
    """Return an ONNX model of one operator on one float."""
    one_float = field(2, field(1, b"\x08\x01" + field(2, field(1, b"\x08\x01"))))
    node = field(1, b"x") + field(2, b"y") + field(4, b"Relu")
    graph = (
        field(1, node) + field(2, b"g") + field(11, field(1, b"x") + one_float) + field(12, field(1, b"y") + one_float)
    )
    return b"\x08\x08" + field(7, graph) + field(8, b"\x10\x0d")


def onnxruntime():
    import numpy
    import onnxruntime

    before = len(threads())
    kept.append(onnxruntime.InferenceSession(relu_model()))
    assert kept[-1].run(None, {"x": numpy.float32([-1])})[0] == 0
    # The calling thread is one of the pool.
    return {"onnxruntime": len(threads()) - before + 1, "onnxruntime version": onnxruntime.__version__}


def numpy():
    import numpy
    import threadpoolctl

    assert (numpy.ones((64, 64)) @ numpy.ones((64, 64))).max() == 64
    return {"numpy": threadpoolctl.threadpool_info()[0]["num_threads"]}


def torch():
    import torch

    before = len(threads())
    forking = torch.jit.CompilationUnit(
        "def one(x):\n return x\ndef two(x):\n return torch.jit.wait(torch.jit.fork(one, x))\n"
    )
    forking.two(torch.ones(1))
    return {"torch": torch.get_num_threads(), "torch inter-op": len(threads()) - before}


def duckdb():
    import duckdb

    connections = duckdb.connect(), duckdb.connect(config={"threads": 5})
    return {"duckdb": [one.sql("SELECT current_setting('threads')").fetchall()[0][0] for one in connections]}


if __name__ == "__main__":
    report = {"rank": int(os.environ.get("CPULAUNCH_WORKER_RANK", "0"))}
    for name in sys.argv[1:]:
        report |= globals()[name]()
    report["masks"] = sorted({tuple(sorted(os.sched_getaffinity(thread))) for thread in threads()})
    os.write(1, json.dumps(report).encode() + b"\n")
    os._exit(0)  # With or without a launcher, torch can abort if Python ends just after a fork's task does.
