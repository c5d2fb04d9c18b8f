"""A program that computes with several threads in each real library, and reports digests of the results."""

import hashlib
import json
import os
from pathlib import Path

import numpy
import onnxruntime
import threadpoolctl
import tokenizers
import torch

from tests.peers.pools import relu_model

FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/PID/stat


def digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


unseeded = [numpy.random.random(), torch.rand(1, dtype=torch.float64).item()]
matrix = numpy.random.default_rng(1).random((300, 300), numpy.float32)
session = onnxruntime.InferenceSession(relu_model())
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "b"))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
results = {
    "numpy": digest(matrix @ matrix),
    "torch": digest((torch.from_numpy(matrix) @ torch.from_numpy(matrix)).tanh().numpy()),
    "onnxruntime": digest(session.run(None, {"x": matrix[0, :1]})[0]),
    "tokenizers": digest(repr([one.ids for one in tokenizer.encode_batch(["a b c"] * 64)]).encode()),
}
threads = [int(name) for name in os.listdir("/proc/self/task")]
report = {
    "rank": int(os.environ["CPULAUNCH_WORKER_RANK"]),
    "results": results,
    "unseeded": unseeded,
    "pools": [torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())],
    "threads": len(threads),
    "masks": sorted({tuple(sorted(os.sched_getaffinity(thread))) for thread in threads}),
    "forked": bool(int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & FORKED_WITHOUT_EXEC),
}
os.write(1, json.dumps(report).encode() + b"\n")
