"""`python grpc_model.py PORT`: `Who` answers with the pid, and `Echo` with that for each message of a stream.

The file MODEL says `crash`, `unready` or a version.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

VERSION = Path(os.environ["MODEL"]).read_text()
if VERSION == "crash":
    sys.exit("the weights are corrupt")


def who(request, context):
    time.sleep(0.01)
    return b"%d" % os.getpid()


def echo(requests, context):
    return (who(request, context) for request in requests)


methods = {"Who": grpc.unary_unary_rpc_method_handler(who), "Echo": grpc.stream_stream_rpc_method_handler(echo)}
server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("Model", methods)])
checks, statuses = health.HealthServicer(), health_pb2.HealthCheckResponse
checks.set("Model", statuses.NOT_SERVING if VERSION == "unready" else statuses.SERVING)
health_pb2_grpc.add_HealthServicer_to_server(checks, server)
server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
server.start()
server.wait_for_termination()
