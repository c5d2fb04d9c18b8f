"""The smallest ordinary server, to run or to import. It says who answered."""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer


class Who(BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(float(self.path[1:] or 0))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"pid": os.getpid(), "rank": rank()}).encode())

    def log_message(self, *_):
        pass


class Server(HTTPServer):
    request_queue_size = 128


def rank():
    return int(os.environ.get("CPULAUNCH_WORKER_RANK", "0"))


def bound(port):
    return Server(("127.0.0.1", port), Who)


def serve(server):
    os.write(1, b"rank %d, pid %d, on port %d\n" % (rank(), os.getpid(), server.server_port))
    server.serve_forever()


def load(folder):
    """Stand for a model that loads until the test makes a file named after this rank."""
    while not os.path.exists(os.path.join(folder, str(rank()))):
        time.sleep(0.01)


if __name__ == "__main__":
    serve(bound(int(sys.argv[1])))
