"""A program that uses each library that --preload lists, with several threads, and reports what it gets."""

import asyncio
import gc
import hashlib
import json
import os
import random
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import aiohttp.test_utils
import aiohttp.web
import fastapi
import flask
import huggingface_hub
import numexpr
import numpy
import onnxruntime
import pandas
import PIL.Image
import pydantic
import scipy.linalg
import scipy.stats
import sentence_transformers
import sklearn.cluster
import starlette.responses
import tokenizers
import torch
import uvicorn
from transformers import AutoModel, BertConfig

from tests.peers.pools import relu_model

MATRIX = numpy.random.default_rng(1).random((300, 300), numpy.float32)


class Answer(pydantic.BaseModel):
    number: int


def digest(array):
    return hashlib.sha256(numpy.ascontiguousarray(array)).hexdigest()[:12]


def by_chance():
    generators = [one for one in gc.get_objects() if type(one) is random.Random]
    with tempfile.NamedTemporaryFile() as file:
        names = [file.name, uuid.uuid4().hex]
    numbers = [numpy.random.random(), scipy.stats.norm.rvs(), torch.rand(1, dtype=torch.float64).item()]
    return [*names, *numbers, *(generator.random() for generator in generators)]


def tokens():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "b"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return [one.ids for one in tokenizer.encode_batch(["a b c"] * 64)]


@torch.inference_mode()
def models():
    torch.manual_seed(0)
    config = BertConfig(vocab_size=2, hidden_size=96, num_hidden_layers=1, intermediate_size=96)
    states = AutoModel.from_config(config).eval()(torch.tensor(tokens())).last_hidden_state
    similar = sentence_transformers.util.cos_sim(states[0], states[1])
    return {"transformers": digest(states), "sentence_transformers": digest(similar)}


def from_flask(number):
    app = flask.Flask(__name__)
    app.get("/")(lambda: {"number": number})
    return app.test_client().get("/").json


async def from_servers():
    async def hello(_):
        return aiohttp.web.Response(text="hello")

    plain, api = aiohttp.web.Application(), fastapi.FastAPI()
    plain.router.add_get("/", hello)
    api.get("/model")(lambda: Answer(number="7"))  # Functions that are not async run in threads.
    api.get("/text")(lambda: starlette.responses.PlainTextResponse("text"))
    server = uvicorn.Server(uvicorn.Config(api, host="127.0.0.1", port=0, log_level="error"))
    serving = asyncio.create_task(server.serve())
    while not server.started:
        await asyncio.sleep(0.01)
    base = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    async with aiohttp.test_utils.TestServer(plain) as other, aiohttp.ClientSession() as client:
        urls = {"aiohttp": other.make_url("/"), "fastapi": f"{base}/model", "starlette": f"{base}/text"}
        found = {name: await (await client.get(url)).text() for name, url in urls.items()}
    server.should_exit = True
    await serving
    return found | {"uvicorn": server.server_state.total_requests}


chance = by_chance()
with ThreadPoolExecutor(3) as pool:
    results = {
        "numpy": digest(MATRIX @ MATRIX),
        "scipy": digest(scipy.linalg.lu_factor(MATRIX)[0]),
        "sklearn": digest(sklearn.cluster.KMeans(3, random_state=0).fit(MATRIX.reshape(-1, 30)).labels_),
        "pandas": digest(list(pool.map(lambda size: pandas.DataFrame(MATRIX).rolling(size).sum(), (2, 3, 4)))),
        "numexpr": [digest(numexpr.evaluate("sin(MATRIX) * 2")), numexpr.get_num_threads()],
        "PIL": digest(list(pool.map(lambda turn: PIL.Image.fromarray(MATRIX).rotate(turn), (10, 20, 30)))),
        "torch": digest((torch.from_numpy(MATRIX) @ torch.from_numpy(MATRIX)).tanh()),
        "onnxruntime": digest(onnxruntime.InferenceSession(relu_model()).run(None, {"x": MATRIX[0, :1]})[0]),
        "tokenizers": digest(tokens()),
        "huggingface_hub": list(pool.map(huggingface_hub.try_to_load_from_cache, ["a/b"] * 3, "xyz")),
        "pydantic": list(pool.map(lambda text: Answer(number=text).number, "123")),
        "flask": list(pool.map(from_flask, range(3))),
        **models(),
        **asyncio.run(from_servers()),
    }
report = {"rank": int(os.environ["CPULAUNCH_WORKER_RANK"]), "results": results, "chance": chance}
sys.stdout.write(json.dumps(report | {"threads": torch.get_num_threads()}) + "\n")
