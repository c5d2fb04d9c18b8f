"""Runs at the start of every Python in a worker, because cpulaunch puts this folder on PYTHONPATH.

That Python may be as old as 2.7: keep this file to syntax that all of them read.
"""

import os
import sys

_HERE = os.path.dirname(__file__)
_PACKAGE = "_cpulaunch_hook"
_OLDEST_HOOKED = 3, 8

sys.path[:] = [entry for entry in sys.path if entry != _HERE]
_hook = None
if sys.version_info >= _OLDEST_HOOKED:
    # The package is made by hand, since importlib.util would load modules that the program may have its own of.
    sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
    sys.modules[_PACKAGE].__path__ = [os.path.dirname(_HERE)]
    _hook = __import__(_PACKAGE + ".start").start

# Python runs only the first sitecustomize on its path, so the user's is ours to run.
_this = sys.modules.pop(__name__)
if _hook:
    _hook.start()
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
    if _hook:
        _hook.stay_first()
