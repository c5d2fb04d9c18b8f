"""The smallest ASGI and WSGI applications that say who answered. Each request takes a moment."""

import asyncio
import json
import os
import time

_WORK = 0.01


def _identity():
    facts = {"pid": os.getpid(), "cpus": sorted(os.sched_getaffinity(0)), "threads": os.environ.get("OMP_NUM_THREADS")}
    return json.dumps(facts).encode()


async def asgi(scope, receive, send):
    await asyncio.sleep(_WORK)
    body = _identity()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})


def wsgi(environ, start_response):
    time.sleep(_WORK)
    body = _identity()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
