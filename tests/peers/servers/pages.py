"""`python pages.py PORT FOLDER` answers /NAME with the bytes of that file, head and all.

Any other path counts a request, and /counted has prometheus_client's page in multiprocess mode.
"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, generate_latest, multiprocess

requests = Counter("requests", "Requests.")


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        file = Path(sys.argv[2], self.path[1:].replace("/", "_"))
        if file.is_file():
            self.wfile.write(file.read_bytes())
        elif self.path == "/counted":
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + generate_latest(registry))
        else:
            requests.inc()
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\ncounted")


HTTPServer(("127.0.0.1", int(sys.argv[1])), Pages).serve_forever()
