"""A worker of inference.py: load a model, then sleep until told to run for a while."""

import json
import socket
import sys

import models

request = models.load(sys.argv[1])
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(sys.argv[2])
    for line in connection.makefile():
        connection.sendall(json.dumps(models.latencies(request, float(line))).encode() + b"\n")
