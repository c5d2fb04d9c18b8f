"""A server of known service time, which answers one request at a time: PORT SECONDS [FAULT].

With the fault `drop` it closes three connections of four unanswered. With `cache` it answers at once a body that it
has seen before. The file in LOG gets each request.
"""

import itertools
import json
import os
import socket
import sys
import time

port, seconds, fault = int(os.environ.get("PORT", sys.argv[1])), float(sys.argv[2]), sys.argv[3:]
listener = socket.create_server(("127.0.0.1", port), backlog=4096)
seen = set()
for number in itertools.count():
    with listener.accept()[0] as connection, connection.makefile("rb") as stream:
        began, head = time.monotonic(), []
        while line := stream.readline().strip():
            head.append(line.decode())
        if not head or (fault == ["drop"] and number % 4):
            continue
        headers = dict(line.lower().split(": ", 1) for line in head[1:])
        body = stream.read(int(headers.get("content-length", 0)))
        if log := os.environ.get("LOG"):
            with open(log, "a") as file:
                print(json.dumps([head[0], headers, body.decode(), os.environ.get("CPULAUNCH_WORKER_RANK")]), file=file)
        if body not in seen:
            time.sleep(max(0, began + seconds - time.monotonic()))
        if fault == ["cache"]:
            seen.add(body)
        status = "404 Not Found" if " /missing" in head[0] else "200 OK"
        connection.sendall(f"HTTP/1.1 {status}\r\nContent-Length: 5\r\nConnection: close\r\n\r\nhello".encode())
