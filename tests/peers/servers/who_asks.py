"""Answers with the client and the scheme that it believes in. As a script it runs Flask, `gevent` or `aiohttp`."""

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
    elif "aiohttp" in sys.argv:
        import uvloop
        from aiohttp import web

        async def answer(asked):
            return web.json_response([asked.remote, asked.scheme])

        site = web.Application()
        site.router.add_get("/{path:.*}", answer)
        web.run_app(site, port=8000, host="0.0.0.0", loop=uvloop.new_event_loop())
    else:
        app.run(host="0.0.0.0", port=8000)
