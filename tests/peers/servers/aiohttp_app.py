"""`python aiohttp_app.py HOST PORT`."""

import os
import sys

from aiohttp import web


async def who(request):
    return web.json_response({"pid": os.getpid()})


app = web.Application()
app.router.add_get("/", who)
web.run_app(app, host=sys.argv[1], port=int(sys.argv[2]))
