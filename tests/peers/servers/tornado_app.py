"""`python tornado_app.py HOST PORT`."""

import asyncio
import os
import sys

from tornado.web import Application, RequestHandler


class Who(RequestHandler):
    def get(self):
        self.write({"pid": os.getpid()})


async def main():
    Application([("/", Who)]).listen(int(sys.argv[2]), sys.argv[1])
    await asyncio.Event().wait()


asyncio.run(main())
