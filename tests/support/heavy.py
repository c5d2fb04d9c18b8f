"""A worker whose model takes memory. The file in its first argument gives the MiB at the peak and once loaded.

It then serves on the socket of --listen, or the port in its second argument, and `/grow/MIB` takes more. With MEETING
set, it first waits until every worker has left a file in that folder. With SHM set, the model goes to a file in
that folder. With ITEMS set, it is a batch job that allocates its peak for each item. With METRICS set, rank 0 first
serves on that port. It imports little, for the guest.
"""

import _signal
import _socket
import os
import sys
import time

with open(sys.argv[1]) as file:
    PEAK, SETTLED = map(int, file.read().split())
FACTS = {"pid": os.getpid(), "cpus": sorted(os.sched_getaffinity(0))}
FACTS |= {name: int(os.environ[f"CPULAUNCH_WORKER_{name.upper()}"]) for name in ("rank", "count", "threads")}
model = []


def as_json(**more):
    return repr(more | FACTS).replace("'", '"').encode() + b"\n"


def grow(mebibytes):
    for _ in range(mebibytes):
        if folder := os.environ.get("SHM"):
            with open(f"{folder}/{FACTS['pid']}", "ab") as weights:
                weights.write(b"x" * (1 << 20))
        else:
            model.append(b"x" * (1 << 20))
        time.sleep(float(os.environ.get("SECONDS_A_MIB", "0.002")))


def answer(connection):
    if request := connection.recv(1 << 16).split():
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + as_json())
        connection.shutdown(_socket.SHUT_WR)
        grow(int(request[1].partition(b"/grow/")[2] or 0))


_signal.signal(_signal.SIGCONT, lambda *_: os.write(1, as_json(event="resumed")))
os.write(1, as_json(event="began"))
if os.environ.get("METRICS") and FACTS["rank"] == 0:
    from http.server import BaseHTTPRequestHandler, HTTPServer
    from threading import Thread

    page = HTTPServer(("127.0.0.1", int(os.environ["METRICS"])), BaseHTTPRequestHandler)
    Thread(target=page.serve_forever, daemon=True).start()
grow(PEAK)
if meeting := os.environ.get("MEETING"):
    open(f"{meeting}/{FACTS['rank']}", "w").close()
    while len(os.listdir(meeting)) < FACTS["count"]:
        time.sleep(0.1)
del model[SETTLED:]
os.write(1, as_json(event="ready"))
if items := int(os.environ.get("ITEMS", "0")):
    for _ in range(items):
        grow(PEAK - SETTLED)
        del model[SETTLED:]
    os.write(1, as_json(event="done"))
    sys.exit()
if len(sys.argv) > 2:
    from http.server import HTTPServer

    HTTPServer(("127.0.0.1", int(sys.argv[2])), lambda connection, *_: answer(connection)).serve_forever()
if "LISTEN_FDS" not in os.environ:
    time.sleep(3600)
listener = _socket.socket(fileno=3)
while True:
    client = _socket.socket(fileno=listener._accept()[0])
    answer(client)
    client.close()
