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
    # importlib.util has both, but would load more modules.
    from _frozen_importlib import module_from_spec
    from _frozen_importlib_external import spec_from_file_location

    _spec = spec_from_file_location(_PACKAGE, os.path.join(os.path.dirname(_HERE), "__init__.py"))
    assert _spec
    sys.modules[_PACKAGE] = module_from_spec(_spec)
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
