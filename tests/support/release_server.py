"""A server on the port in its argument, whose model is MODEL: a word, or a folder with that word in the file `kind`.

crash   exits while it loads            hang    never loads, and ignores TERM
broken  passes /health, and answers     late    opens its port, and answers 404 and then 503 while it loads
        all else with 500               quits   opens its port, answers 404, and exits 0 since it cannot load
lazy    loads at its first request      tired   exits 0 after five requests
"""

import json
import os
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

MODEL = os.environ["MODEL"]
KIND = Path(MODEL, "kind").read_text() if "/" in MODEL else MODEL
if KIND == "good, as worker 0 only" and os.environ["CPULAUNCH_WORKER_RANK"] != "0":
    KIND = "crash"
if KIND == "crash":
    sys.exit("the weights are corrupt")
if KIND == "hang":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("hanging in", os.getpid(), flush=True)
    threading.Event().wait()
STARTED, answered = time.monotonic(), []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, age = self.rfile.read(int(self.headers.get("Content-Length", 0))), time.monotonic() - STARTED
        if self.path == "/health":
            return self.reply(200, "ok")
        if KIND == "quits" or (KIND == "late" and age < 0.8):
            return self.reply(404 if age < 0.4 else 503, "loading")
        if KIND == "broken":
            return self.reply(500, f'no "tensor" for {self.headers["Authorization"]} {os.environ.get("TOKEN")}\n')
        if KIND == "lazy" and not answered:
            time.sleep(1.5)
        if self.command == "POST":
            seen = {"event": "request", "pid": os.getpid(), "size": len(body), "headers": dict(self.headers)}
            print(json.dumps(seen) + "\n", end="", flush=True)
        answered.append(self.path)
        return self.reply(200, json.dumps({"pid": os.getpid(), "version": KIND, "first": len(answered) == 1}))

    do_GET = do_POST

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


HTTPServer.request_queue_size = 128
server = HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
server.timeout = 0.05
while not (KIND == "quits" and time.monotonic() > STARTED + 1) and not (KIND == "tired" and len(answered) >= 5):
    server.handle_request()
