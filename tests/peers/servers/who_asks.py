"""Answers with the client and the scheme that it believes in. As a script it runs Flask's server, or `gevent`."""

import json
import sys

from flask import Flask, request
from werkzeug.middleware.proxy_fix import ProxyFix

app = Flask(__name__)
proxied = ProxyFix(app)


@app.route("/", defaults={"_": ""})
@app.route("/<path:_>")
def who(_):
    return [request.remote_addr, request.scheme + request.script_root]


async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps([scope["client"][0], scope["scheme"]]).encode()})


if __name__ == "__main__":
    if "gevent" in sys.argv:
        from gevent.pywsgi import WSGIServer

        WSGIServer(("0.0.0.0", 8000), app).serve_forever()
    else:
        app.run(host="0.0.0.0", port=8000)
