"""A small inference server to launch: `cpulaunch --ninstances 4 -- python serve.py`. It needs only numpy.

    GET  /                  this worker's rank, CPUs and threads
    GET  /embed?text=...    a 256-number embedding of the text
    POST /embed             the same, for the request's body

It listens on the socket of --listen, else on PORT, else on 8000 plus its rank; HOST defaults to 127.0.0.1.
The model is a real transformer encoder with seeded random weights, so there is nothing to download.
"""

import json
import os
import select
import signal
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import numpy as np

RANK = int(os.environ.get("CPULAUNCH_WORKER_RANK", "0"))
WIDTH, LAYERS, TOKENS = 256, 4, 128
MAX_BODY = 1 << 20
IDLE_TIMEOUT = 30

stopping = threading.Event()
stop_reader, stop_writer = os.pipe()


class Encoder:
    """Embeds bytes with a few layers of self-attention."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)

        def weights(rows: int, columns: int) -> np.ndarray:
            return random.standard_normal((rows, columns), np.float32) / rows**0.5

        self.bytes, self.positions = weights(256, WIDTH), weights(TOKENS, WIDTH)
        shapes = (WIDTH, 3 * WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        self.layers = [[weights(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.turn = threading.Lock()  # One inference at a time: each already uses all of this worker's cores.

    def embed(self, text: bytes) -> list[float]:
        with self.turn:
            state = self.bytes[list(text[:TOKENS].ljust(TOKENS))] + self.positions
            for attention, widen, narrow in self.layers:
                query, key, value = np.split(normalised(state) @ attention, 3, axis=1)
                scores = query @ key.T / WIDTH**0.5
                scores = np.exp(scores - scores.max(axis=1, keepdims=True))
                state = state + scores / scores.sum(axis=1, keepdims=True) @ value
                state = state + np.maximum(normalised(state) @ widen, 0) @ narrow
        mean = state.mean(axis=0)
        return [round(float(number), 5) for number in mean / np.linalg.norm(mean)]


def normalised(state: np.ndarray) -> np.ndarray:
    return (state - state.mean(axis=1, keepdims=True)) / (state.std(axis=1, keepdims=True) + 1e-5)


def identity() -> dict[str, object]:
    threads = os.environ.get("OMP_NUM_THREADS", "")
    cpus = sorted(os.sched_getaffinity(0))
    return {"rank": RANK, "pid": os.getpid(), "cpus": cpus, "threads": int(threads) if threads.isdecimal() else None}


class Handler(BaseHTTPRequestHandler):
    """Answers on one connection."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = IDLE_TIMEOUT
    rbufsize = 0  # so that a waiting request always shows on the socket
    model = Encoder()

    def handle(self) -> None:
        """Serve requests until the client leaves, or until the server stops and this connection is idle."""
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        poller.register(stop_reader, select.POLLIN)
        self.close_connection = False
        try:
            while not self.close_connection and poller.poll(IDLE_TIMEOUT * 1000):
                if stopping.is_set() and not select.select([self.connection], [], [], 0.2)[0]:
                    return
                self.handle_one_request()
        except ConnectionError:
            pass

    def do_GET(self) -> None:
        self.answer(parse_qs(urlsplit(self.path).query).get("text", [""])[0].encode())

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > MAX_BODY:
            self.send_error(413, f"send at most {MAX_BODY} bytes, with a Content-Length")
            return
        body = b""
        while chunk := self.rfile.read(int(length) - len(body)):
            body += chunk
        self.answer(body)

    def answer(self, text: bytes) -> None:
        path = urlsplit(self.path).path
        if path not in ("/", "/embed"):
            self.send_error(404, "try / or /embed?text=hello")
            return
        result = identity() | ({"embedding": self.model.embed(text)} if path == "/embed" else {})
        body = json.dumps(result).encode() + b"\n"
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if stopping.is_set():
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Stay quiet: a line a request would cost more than some requests do."""


class Server(ThreadingHTTPServer):
    """Finishes the requests in flight when it is closed."""

    daemon_threads = False


def listener() -> socket.socket:
    if os.environ.get("LISTEN_PID") == str(os.getpid()):
        return socket.socket(fileno=3)
    address = os.environ.get("HOST", "127.0.0.1"), int(os.environ.get("PORT", 8000 + RANK))
    try:
        return socket.create_server(address, backlog=1024)
    except OSError as error:
        sys.exit(f"serve.py: cannot listen on port {address[1]}: {os.strerror(error.errno)}; try --base-port")


def stop(*_: object) -> None:
    stopping.set()
    os.write(stop_writer, b".")


def main() -> None:
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, stop)
    with Server(("", 0), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener()
        host, port = server.socket.getsockname()[:2]
        os.write(1, f"serving on http://{host}:{port} {json.dumps(identity())}\n".encode())
        while stop_reader not in select.select([server, stop_reader], [], [])[0]:
            server.handle_request()


if __name__ == "__main__":
    main()
