"""Runs at the start of every Python in a worker, because cpulaunch puts this folder on PYTHONPATH.

That Python need not have cpulaunch, and may be as old as 2.7: keep this file to syntax that all of them read.
"""

import os
import sys

_HERE = os.path.dirname(__file__)
_OLDEST_HOOKED = 3, 8

sys.path[:] = [entry for entry in sys.path if entry != _HERE]
_hook = None
if sys.version_info >= _OLDEST_HOOKED:
    from _frozen_importlib_external import SourceFileLoader  # importlib.machinery would load more modules.

    _hook = type(sys)("cpulaunch_hook")
    _hook.__file__ = os.path.join(_HERE, "start.py")
    SourceFileLoader(_hook.__name__, _hook.__file__).exec_module(_hook)
    _hook.start()

# Python runs only the first sitecustomize on its path, so the user's is ours to run.
_this = sys.modules.pop(__name__)
if _hook and "CPULAUNCH_WORKER_TEMPLATE" in os.environ:
    _hook.be_a_template()  # Returns in each forked worker, whose Python then runs the program as usual.
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
    if _hook:
        _hook.stay_first()
