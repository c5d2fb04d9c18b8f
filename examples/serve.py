"""A small inference server on port 8000, or on HOST and PORT. It needs only numpy.

    GET  /                  the answering process's pid and CPUs
    GET  /embed?text=...    the same, with a 256-number embedding of the text
    POST /embed             the same, for the request's body

The model is a real transformer encoder with seeded random weights, so there is nothing to download. MODEL_SEED
chooses the weights, as a model's path would.
"""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import numpy as np

WIDTH, LAYERS, TOKENS = 256, 4, 128
MAX_BODY = 1 << 20


class Encoder:
    """Embeds bytes with a few layers of self-attention."""

    def __init__(self) -> None:
        random = np.random.default_rng(int(os.environ.get("MODEL_SEED", "0")))

        def weights(rows: int, columns: int) -> np.ndarray:
            return random.standard_normal((rows, columns), np.float32) / rows**0.5

        self.bytes, self.positions = weights(256, WIDTH), weights(TOKENS, WIDTH)
        shapes = (WIDTH, 3 * WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        self.layers = [[weights(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.turn = threading.Lock()  # One inference at a time: each already uses all of this process's cores.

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


class Handler(BaseHTTPRequestHandler):
    """Answers one request."""

    disable_nagle_algorithm = True
    timeout = 5  # so that a silent client cannot hold up a stop
    model = Encoder()

    def do_GET(self) -> None:
        self.answer(parse_qs(urlsplit(self.path).query).get("text", [""])[0].encode())

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if length.isdecimal() and int(length) <= MAX_BODY:
            self.answer(self.rfile.read(int(length)))
        else:
            self.send_error(413, f"send at most {MAX_BODY} bytes, with a Content-Length")

    def answer(self, text: bytes) -> None:
        path = urlsplit(self.path).path
        if path not in ("/", "/embed"):
            self.send_error(404, "try / or /embed?text=hello")
            return
        result = {"pid": os.getpid(), "cpus": sorted(os.sched_getaffinity(0))}
        if path == "/embed":
            result["embedding"] = self.model.embed(text)
        body = json.dumps(result).encode() + b"\n"
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Stay quiet: a line a request would cost more than some requests do."""


class Server(ThreadingHTTPServer):
    """Finishes the requests in flight when it is closed."""

    daemon_threads = False
    request_queue_size = 1024


def main() -> None:
    host, port = os.environ.get("HOST", "127.0.0.1"), int(os.environ.get("PORT", "8000"))
    with Server((host, port), Handler) as server:
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: threading.Thread(target=server.shutdown).start())
        print(f"process {os.getpid()} is serving on http://{host}:{port}\n", end="", flush=True)
        server.serve_forever(poll_interval=0.1)


if __name__ == "__main__":
    main()
