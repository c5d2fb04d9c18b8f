"""`python grpc_app.py HOST PORT`: one method, which answers with the server's pid."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

who = grpc.unary_unary_rpc_method_handler(lambda request, context: b"%d" % os.getpid())
server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Server", {"Who": who})])
server.add_insecure_port(f"{sys.argv[1]}:{sys.argv[2]}")
server.start()
server.wait_for_termination()
