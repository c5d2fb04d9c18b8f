"""A launch of model.py without any capability, whose model a test can swap."""

import json
import socket
import sys

from tests.support.load import get
from tests.support.running import PATIENCE, ROOT, UNPRIVILEGED, Launch, free_ports

SERVERS = {
    "http.server": f"{sys.executable} tests/support/model.py {{port}}",
    "uvicorn": "uvicorn --log-level warning --lifespan off --port {port} tests.support.model:asgi",
    "gunicorn": "gunicorn --log-level warning --timeout 0 --bind 127.0.0.1:{port} tests.support.model:wsgi",
    "flask": f"{sys.executable} -m tests.peers.servers.flask_model {{port}}",
}


class Service(Launch):
    """`ports` is None for no flag, or the option that gives the port."""

    def __init__(self, folder, *options, server="http.server", ports=None, version="one", env=None):
        self.model = folder / "model"
        self.model.write_text(version)
        self.port = free_ports(5)
        command = SERVERS[server]
        if ports == "--base-port":
            options += ports, self.port
        else:
            command = command.format(port=self.port)
        if ports == "--listen":
            options += ports, f"127.0.0.1:{self.port}"
        env = {"MODEL": str(self.model), "XDG_RUNTIME_DIR": str(folder), **(env or {})}
        super().__init__((*options, "--", *command.split()), env=env, before=UNPRIVILEGED, cwd=ROOT)

    def wait_until_serving(self):
        result = self.status("--wait", PATIENCE - 5)
        assert result.returncode == 0, result.stdout + result.stderr + self.expect(r"(?s).+")[0]
        return self

    def workers(self):
        return json.loads(self.status("--json").stdout)["workers"]

    def versions(self, requests=20):
        return {json.loads(get(self.port))["version"] for _ in range(requests)}

    def deadlock(self):
        """Hang one worker for good, and return the process that hangs."""
        with socket.create_connection(("127.0.0.1", self.port), PATIENCE) as connection:
            connection.sendall(b"GET /deadlock HTTP/1.1\r\nHost: localhost\r\n\r\n")
            return int(self.expect(r"deadlock in (\d+)\n")[-1])
