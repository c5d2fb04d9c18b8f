"""all-MiniLM-L6-v2 from Hugging Face, on ONNX Runtime. MODEL names another repository with the same two files."""

import os

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer

REPOSITORY = os.environ.get("MODEL", "Xenova/all-MiniLM-L6-v2")


def fetch(name: str) -> str:
    """Return the path of one of the model's files. Only the first call downloads it."""
    cached = try_to_load_from_cache(REPOSITORY, name)
    return cached if isinstance(cached, str) else hf_hub_download(REPOSITORY, name)


tokenizer = Tokenizer.from_file(fetch("tokenizer.json"))
tokenizer.no_padding()
session = onnxruntime.InferenceSession(fetch("onnx/model.onnx"))


def embed(text: str) -> list[float]:
    """Return a vector of length 1 for a text."""
    tokens = np.array([tokenizer.encode(text).ids])
    inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    mean = session.run(None, inputs)[0][0].mean(axis=0)
    return (mean / np.linalg.norm(mean)).tolist()
