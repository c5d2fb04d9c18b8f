"""`python flask_app.py HOST PORT [waitress|gevent]`, and the application for gunicorn."""

import logging
import os
import sys
import time

from flask import Flask

app = Flask(__name__)


@app.get("/")
def who():
    time.sleep(0.01)
    return {"pid": os.getpid()}


if __name__ == "__main__":
    host, port = sys.argv[1], int(sys.argv[2])
    if "waitress" in sys.argv:
        import waitress

        waitress.serve(app, host=host, port=port)
    elif "gevent" in sys.argv:
        from gevent.pywsgi import WSGIServer

        WSGIServer((host, port), app, log=None).serve_forever()
    else:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        app.run(host=host, port=port)
