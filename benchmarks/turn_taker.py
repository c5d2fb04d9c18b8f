"""A worker of inference.py: load a model, then sleep until told to run for a while."""

import json
import socket
import sys

import models

request = models.load(sys.argv[1])
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(sys.argv[2])
    for line in connection.makefile():
        turn = (0, models.REQUESTS_IN_A_TURN) if sys.argv[1] == models.RANDOM_SHAPES else (float(line),)
        connection.sendall(json.dumps(models.latencies(request, *turn)).encode() + b"\n")
