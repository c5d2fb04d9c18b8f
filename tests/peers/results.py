"""A program that computes with the libraries that its arguments name, and reports a digest of each result."""

import hashlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

MATRIX = np.random.default_rng(0).standard_normal((128, 128), dtype=np.float32)


def digest(array):
    return hashlib.sha256(np.ascontiguousarray(array)).hexdigest()


def numpy():
    """From several threads, so that the allocator has work on each CPU."""
    with ThreadPoolExecutor(4) as pool:
        return digest(list(pool.map(lambda size: (np.tile(MATRIX, (size, 1)) @ MATRIX).sum(), range(1, 9))))


def torch():
    import torch

    images = torch.from_numpy(MATRIX).reshape(1, 4, 64, 64)
    result = torch.conv2d(images, images[..., :3, :3].repeat(8, 1, 1, 1))
    return [digest((result @ result.mT).numpy()), torch.get_num_threads()]


def openvino():
    import openvino
    from openvino import opset13

    given = opset13.parameter(MATRIX.shape, np.float32)
    model = openvino.Model([opset13.matmul(given, MATRIX, False, False)], [given])
    compiled = openvino.Core().compile_model(model, "CPU")
    return [digest(compiled(MATRIX)[0]), *map(compiled.get_property, ("INFERENCE_NUM_THREADS", "ENABLE_CPU_PINNING"))]


if __name__ == "__main__":
    report = {name: globals()[name]() for name in sys.argv[1:]}
    with open("/proc/self/maps") as maps:
        loaded = maps.read()
    report["allocators"] = [name for name in ("tcmalloc", "jemalloc") if f"lib{name}" in loaded]
    print(json.dumps(report | {"rank": 0, "cpus": sorted(os.sched_getaffinity(0)), "count": os.cpu_count()}))
