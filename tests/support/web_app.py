"""An app with the kinds of request that a proxy can get wrong, as `asgi` and `wsgi`.

Each request is a line in the file `log` of the folder FOLDER. /hold/NAME answers once a file of that name is there.
"""

import asyncio
import hashlib
import json
import os
import time
from pathlib import Path

FOLDER = Path(os.environ["FOLDER"])


def begin(method, path):
    if path != "/health":
        with (FOLDER / "log").open("a") as log:
            log.write(f"{os.getpid()} {method} {path}\n")
    if path == "/crash" or (path == "/crash-once" and not (FOLDER / "crashed").exists()):
        (FOLDER / "crashed").touch()
        os.killpg(0, 9)  # gunicorn's master too


def is_held(path):
    return path.startswith(("/hold/", "/stream/")) and not (FOLDER / path.split("/")[2]).exists()


def answer(path, body, client):
    sick = path == "/health" and (FOLDER / f"sick-{os.getpid()}").exists()
    facts = {"pid": os.getpid(), "digest": hashlib.sha256(body).hexdigest(), "client": client}
    return 503 if sick else 200, json.dumps(facts).encode()


async def echo(receive, send):
    await receive()
    await send({"type": "websocket.accept"})
    while (message := await receive())["type"] == "websocket.receive":
        await send({"type": "websocket.send", "text": message["text"]})


async def asgi(scope, receive, send):
    if scope["type"] == "websocket":
        await echo(receive, send)
        return
    path, parts = scope["path"], [await receive()]
    while parts[-1].get("more_body"):
        parts.append(await receive())
    begin(scope["method"], path)
    status, body = answer(path, b"".join(part.get("body", b"") for part in parts), scope["client"][0])
    if path.startswith("/stream/"):
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": b"first\n", "more_body": True})
    await asyncio.sleep(0.005)
    while is_held(path):
        await asyncio.sleep(0.01)
    if not path.startswith("/stream/"):
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def wsgi(environ, start_response):
    path, upload = environ["PATH_INFO"], environ["wsgi.input"].read()
    begin(environ["REQUEST_METHOD"], path)
    status, body = answer(path, upload, environ["REMOTE_ADDR"])
    start_response(f"{status} Done", [])
    if path.startswith("/stream/"):
        yield b"first\n"
    time.sleep(0.005)
    while is_held(path):
        time.sleep(0.01)
    yield body
