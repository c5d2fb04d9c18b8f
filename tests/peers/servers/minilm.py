"""MiniLM embeddings on ONNX Runtime, served by FastAPI or Flask: `python minilm.py fastapi|flask PORT`."""

import os
import sys

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer


def fetch(name):
    model = "Xenova/all-MiniLM-L6-v2"
    return try_to_load_from_cache(model, name) or hf_hub_download(model, name)


tokenizer = Tokenizer.from_file(fetch("tokenizer.json"))
tokenizer.no_padding()
session = onnxruntime.InferenceSession(fetch("onnx/model.onnx"))


def embed(text: str):
    ids = np.array([tokenizer.encode(text).ids])
    states = session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})[0]
    mean = states[0].mean(axis=0)
    return {"pid": os.getpid(), "embedding": (mean / np.linalg.norm(mean)).tolist()}


if sys.argv[1] == "fastapi":
    import uvicorn
    from fastapi import FastAPI

    app = FastAPI()
    app.get("/embed/{text}")(embed)
    uvicorn.run(app, port=int(sys.argv[2]), log_level="warning")
elif sys.argv[1] == "flask":
    from flask import Flask

    app = Flask(__name__)
    app.get("/embed/<text>")(embed)
    app.run(port=int(sys.argv[2]))
