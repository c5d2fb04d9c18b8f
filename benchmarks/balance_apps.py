"""What balance.py serves. A request of `asgi` or `wsgi` holds its worker for 40 ms, by a sleep."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable

WORK = 0.04
leaked = []


def answer(path: str) -> bytes:
    if path == "/":
        time.sleep(WORK)
    elif path.startswith("/sleep/"):
        time.sleep(float(path.removeprefix("/sleep/")))
    elif path == "/leak":
        leaked.append(b"x" * (150 << 20))
    return json.dumps({"pid": os.getpid()}).encode()


async def asgi(scope: dict, receive: Callable, send: Callable) -> None:
    body = answer(scope["path"])
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})


def wsgi(environ: dict, start_response: Callable) -> Iterable[bytes]:
    body = answer(environ["PATH_INFO"])
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


def serve_flask(port: int) -> None:
    """Flask's own server has a thread for each request, and they take turns at the one model."""
    import logging

    from flask import Flask, request

    app, model = Flask(__name__), threading.Lock()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)

    @app.before_request
    def infer() -> bytes:
        with model:
            return answer(request.path)

    app.run(port=port)


def load_minilm() -> Callable[[str], dict]:
    """MiniLM on ONNX Runtime, from text to embedding."""
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from models import minilm_onnx_file
    from tokenizers import Tokenizer

    name = "Xenova/all-MiniLM-L6-v2", "tokenizer.json"
    tokenizer = Tokenizer.from_file(try_to_load_from_cache(*name) or hf_hub_download(*name))
    tokenizer.no_padding()
    tokenizer.enable_truncation(512)
    session = onnxruntime.InferenceSession(minilm_onnx_file())

    def embed(text: str) -> dict:
        ids = np.array([tokenizer.encode(text).ids])
        states = session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})[0]
        return {"pid": os.getpid(), "norm": float(np.linalg.norm(states[0].mean(axis=0)))}

    return embed


def minilm() -> object:
    from fastapi import FastAPI

    app, embed = FastAPI(), load_minilm()

    @app.get("/{text}")
    async def route(text: str) -> dict:
        return embed(text)

    return app


def minilm_flask() -> object:
    from flask import Flask

    app = Flask(__name__)
    app.get("/<text>")(load_minilm())
    return app


if __name__ == "__main__":
    serve_flask(int(sys.argv[1]))
