"""The tests' model behind Flask's own server, which dies of TERM."""

import sys

from flask import Flask

from tests.support import model

app = Flask(__name__)
app.wsgi_app = model.wsgi
app.run("127.0.0.1", int(sys.argv[1]))
