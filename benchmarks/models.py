"""Real models, loaded by name and left at their libraries' default thread settings.

As a script it is a ready workload for `cpulaunch bench`: `python models.py minilm-onnx --seconds 3`.
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

# Runs one request of a batch size and a sequence length or image side.
Model = Callable[[int, int], object]


def minilm_onnx_file() -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
    return try_to_load_from_cache(*name) or hf_hub_download(*name)


def minilm_onnx() -> Model:
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Stands for a user who edits the program; it is 0, the default, in every other arm.
    options.intra_op_num_threads = int(os.environ.get("EDITED_PROGRAM_THREADS", "0"))
    session = onnxruntime.InferenceSession(minilm_onnx_file(), options)

    def run(batch: int, length: int) -> object:
        ids = np.arange(1000, 1000 + batch * length, dtype=np.int64).reshape(batch, length)
        return session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})

    return run


def text_encoder(name: str) -> Model:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name).eval()
    return torch.inference_mode()(lambda batch, length: model(torch.randint(1000, 20000, (batch, length))))


def resnet_torch() -> Model:
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    return torch.inference_mode()(lambda batch, side: model(torch.rand(batch, 3, side, side)))


def dinov2_torch() -> Model:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    return torch.inference_mode()(lambda batch, side: model(torch.rand(batch, 3, side, side)))


def mlp_torch() -> Model:
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4))).eval()
    return torch.inference_mode()(lambda batch, _: model(torch.rand(batch, 32)))


def distilgpt2_torch() -> Model:
    """Return a model that generates tokens one by one, after a prompt of four."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()

    def run(batch: int, tokens: int) -> object:
        prompt = torch.randint(1000, 20000, (batch, 4))
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **lengths)

    return run


def whisper_torch() -> Model:
    """Return a model that encodes 30 seconds of sound, and decodes tokens one by one."""
    import torch
    from transformers import WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()

    def run(batch: int, tokens: int) -> object:
        return model.generate(torch.rand(batch, 80, 3000), language="en", min_new_tokens=tokens, max_new_tokens=tokens)

    return run


minilm_torch = partial(text_encoder, "sentence-transformers/all-MiniLM-L6-v2")
distilbert_torch = partial(text_encoder, "distilbert/distilbert-base-uncased")
# A turn of this model is a fixed number of requests, whose shapes are random and the same in every process.
RANDOM_SHAPES, REQUESTS_IN_A_TURN = "minilm-torch-random", 10
# The loader, the usual shape, and the largest shape of a run that varies it.
MODELS = {
    "minilm-onnx": (minilm_onnx, (1, 64), (16, 256)),
    "minilm-torch": (minilm_torch, (1, 64), (16, 256)),
    "resnet-torch": (resnet_torch, (4, 224), (6, 320)),
    RANDOM_SHAPES: (minilm_torch, (1, 64), (3, 128)),
    "distilbert-torch": (distilbert_torch, (1, 64), (4, 256)),
    "dinov2-torch": (dinov2_torch, (1, 224), (2, 320)),
    "mlp-torch": (mlp_torch, (1, 32), (64, 32)),
    "distilgpt2-torch": (distilgpt2_torch, (1, 12), (2, 64)),
    "whisper-torch": (whisper_torch, (1, 24), (1, 64)),
}


def load(name: str) -> Callable[[], object]:
    """Return a function that runs one warmed-up request of the usual shape, or of a random one."""
    if name == RANDOM_SHAPES:
        return run_varied(name, 3 * REQUESTS_IN_A_TURN)
    loader, shape, _ = MODELS[name]
    model = loader()
    for _ in range(3):
        model(*shape)
    return lambda: model(*shape)


def run_varied(name: str, requests: int) -> Callable[[], object]:
    """Run requests of random shapes, and return a function that runs one more."""
    loader, _, (batch, size) = MODELS[name]
    model, shapes = loader(), random.Random(0)

    def request() -> object:
        return model(shapes.randint(1, batch), shapes.randint(32, size))

    for _ in range(requests):
        request()
    return request


def latencies(request: Callable[[], object], seconds: float, least: int = 2) -> list[float]:
    times = [time.perf_counter()]
    while times[-1] < times[0] + seconds or len(times) <= least:
        request()
        times.append(time.perf_counter())
    return [end - start for start, end in pairwise(times)]


def p95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--varied", type=int, metavar="N", help="run N requests of varying shapes, and print memory")
    args = parser.parse_args()
    if args.varied:
        still_loaded = run_varied(args.model, args.varied)
        with open("/proc/self/status") as status:
            print("".join(line for line in status if line.startswith(("VmHWM", "VmRSS"))), end="")
    else:
        taken = latencies(load(args.model), args.seconds)
        print(f"{len(taken) / sum(taken):.2f} requests/s, p95 {p95(taken) * 1000:.2f} ms")
