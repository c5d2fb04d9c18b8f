"""An ordinary MiniLM server, which knows nothing of cpulaunch: `POST /embed` with {"text": ...}.

With LAZY set, it loads the model on first use.
"""

import functools
import os

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from models import minilm_onnx_file
from tokenizers import Tokenizer

name = "Xenova/all-MiniLM-L6-v2", "tokenizer.json"
tokenizer = Tokenizer.from_file(try_to_load_from_cache(*name) or hf_hub_download(*name))
tokenizer.no_padding()
session, app = functools.cache(lambda: onnxruntime.InferenceSession(minilm_onnx_file())), FastAPI()
if not os.environ.get("LAZY"):
    session()


@app.get("/health")
async def health() -> str:
    return "ok"


@app.post("/embed")
async def embed(body: dict) -> list[float]:
    ids = np.array([tokenizer.encode(body["text"]).ids])
    states = session().run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})[0]
    return states[0].mean(axis=0).tolist()


if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ.get("PORT", "8000")), log_level="warning")
