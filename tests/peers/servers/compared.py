"""One model behind each kind of server: `python compared.py KIND PORT`, or `wsgi` and `asgi` for gunicorn.

`/sleep/S` takes that long, `/model/S` has a subprocess take that long, and `/stream/S` sends three parts with two such
pauses. With SHUTDOWN_SECONDS set, the server has a shutdown handler that takes that long. Each server prints a line
when it has loaded, when a slow request begins, and when its handler has finished.
"""

import asyncio
import atexit
import logging
import os
import signal
import subprocess
import sys
import threading
import time

SHUTDOWN_SECONDS = float(os.environ.get("SHUTDOWN_SECONDS", "0"))
MODEL = subprocess.Popen(["sh", "-c", "while read s; do sleep $s; echo; done"], stdin=-1, stdout=-1, bufsize=0)


def say(event):
    os.write(1, f"{event} in {os.getpid()}\n".encode())


def parts(path):
    """Yield the three bytes of an answer."""
    _, verb, seconds = path.split("/")
    if float(seconds) > 1:
        say("began")
    if verb == "stream":
        for _ in range(2):
            yield b"."
            time.sleep(float(seconds))
        yield b"."
    elif verb == "model":
        MODEL.stdin.write(seconds.encode() + b"\n")
        yield b"..." if MODEL.stdout.readline() else b"bad"
    else:
        time.sleep(float(seconds))
        yield b"..."


async def parts_in_a_thread(path):
    remaining = parts(path)
    while part := await asyncio.to_thread(next, remaining, None):
        yield part


def shut_down(*_):
    if SHUTDOWN_SECONDS:
        time.sleep(SHUTDOWN_SECONDS)
        say("shut down")


def handle_term():
    if SHUTDOWN_SECONDS:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(shut_down()))


def wsgi(environ, start_response):
    start_response("200 OK", [("Content-Length", "3")])
    return parts(environ["PATH_INFO"])


async def asgi(scope, receive, send):
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await asyncio.to_thread(shut_down)
        await send({"type": "lifespan.shutdown.complete"})
    elif scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while (await receive())["type"] == "websocket.receive":
            pass
    else:
        head = {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"3")]}
        async for part in parts_in_a_thread(scope["path"]):
            if head:
                head = await send(head)
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})


def serve_uvicorn(port):
    import uvicorn

    uvicorn.run(asgi, port=port, log_level="warning")


def serve_flask(port):
    from flask import Flask

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app = Flask(__name__)
    app.wsgi_app = wsgi
    handle_term()
    app.run("127.0.0.1", port)


def serve_http_server(port):
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            for index, part in enumerate(parts(self.path)):
                if not index:
                    self.send_response_only(200)
                    self.send_header("Content-Length", "3")
                    self.end_headers()
                self.wfile.write(part)

    handle_term()
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


def serve_aiohttp(port):
    from aiohttp import web

    sockets = []

    async def answer(request):
        if request.path == "/ws":
            sockets.append(socket := web.WebSocketResponse())
            await socket.prepare(request)
            async for _ in socket:
                pass
            return socket
        response = web.StreamResponse(headers={"Content-Length": "3"})
        async for part in parts_in_a_thread(request.path):
            await response.prepare(request)
            await response.write(part)
        return response

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    app.on_shutdown.append(lambda _: asyncio.gather(*(socket.close(code=1001) for socket in sockets)))
    app.on_cleanup.append(lambda _: asyncio.to_thread(shut_down))
    web.run_app(app, host="127.0.0.1", port=port, print=None)


def serve_grpcio(port):
    from concurrent.futures import ThreadPoolExecutor

    import grpc

    methods = {"Ask": grpc.unary_stream_rpc_method_handler(lambda path, _: parts(path.decode()))}
    server = grpc.server(ThreadPoolExecutor(16), [grpc.method_handlers_generic_handler("Model", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    handle_term()
    say("listening")
    threading.Event().wait()


say("loaded")
if __name__ == "__main__":
    globals()["serve_" + sys.argv[1].replace(".", "_")](int(sys.argv[2]))
elif "asgi" not in sys.argv:
    atexit.register(shut_down)
