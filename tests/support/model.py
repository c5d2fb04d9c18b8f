"""A model for tests, which is whatever the file MODEL says when a worker loads it.

`crash`, `late crash` and `hang` do that while loading, `slow` takes a second, and any other word is a version that
works.

As a script it is a single-threaded server on the port in its argument. `asgi` and `wsgi` are the same for real servers.
"""

import asyncio
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

VERSION = Path(os.environ["MODEL"]).read_text()
if VERSION == "late crash":
    time.sleep(2)
    raise RuntimeError("the weights are corrupt")
if VERSION == "crash":
    sys.exit("the weights are corrupt")
if VERSION == "hang":
    threading.Event().wait()
if VERSION.startswith("slow"):
    time.sleep(float(os.environ.get("LOAD_SECONDS", "1")))

leaked = []


def answer(path):
    """`/sleep/S`, `/spin/S`, `/leak/MIB[/PID]` and `/deadlock` do that. /health fails while a file names the pid."""
    _, verb, amount, pid, *_ = [*path.split("/"), "", ""]
    if verb == "sleep":
        time.sleep(float(amount))
    elif verb == "spin":
        end = time.monotonic() + float(amount)
        while time.monotonic() < end:
            pass
    elif verb == "leak" and pid in ("", str(os.getpid())):
        leaked.append(b"x" * (int(amount) << 20))
    elif verb == "deadlock":
        print("deadlock in", os.getpid(), flush=True)
        threading.Event().wait()
    sick = verb == "health" and Path(os.environ["MODEL"]).with_name(str(os.getpid())).exists()
    status = 503 if sick or (verb == "health" and VERSION == "unready") else 200
    return status, json.dumps({"pid": os.getpid(), "version": VERSION}).encode()


async def asgi(scope, receive, send):
    await asyncio.sleep(0.01)
    status, body = answer(scope["path"])
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})


def wsgi(environ, start_response):
    time.sleep(0.01)
    status, body = answer(environ["PATH_INFO"])
    start_response(f"{status} Done", [("Content-Length", str(len(body)))])
    return [body]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = answer(self.path)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    HTTPServer.request_queue_size = 128
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
