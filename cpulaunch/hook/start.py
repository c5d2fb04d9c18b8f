"""The hook's entry point: read the worker's settings, and arrange the patches that they ask for."""

import os
import stat
import sys

from . import patching, protocol, worker

_TEMPLATE_FAILED = 125


def size_pools() -> None:
    """Read the settings again, and size the pools that read no variable. `cpulaunch.pin` calls this."""
    worker.read_settings()
    _patch_pools()


def _patch_pools() -> None:
    patching.arrange(patching.POOLS, ["onnxruntime", "duckdb", "torch"], if_loaded=False)  # Their pools may be running.
    patching.arrange(patching.POOLS, ["numba", "joblib._parallel_backends", "openvino"])
    patching.arrange(patching.POOLS, ["llama_cpp", "llama_cpp.server.settings"])


def _correct_listen_variables() -> None:
    """Correct LISTEN_PID and UVICORN_FD after a wrapper that did not exec, and that may have closed fd 3."""
    try:
        has_socket = stat.S_ISSOCK(os.fstat(protocol.LISTEN_FD).st_mode)
    except OSError:
        has_socket = False
    if has_socket:
        os.environ["LISTEN_PID"] = str(os.getpid())
    elif os.environ.get("UVICORN_FD") == str(protocol.LISTEN_FD):
        del os.environ["UVICORN_FD"]


def stay_first() -> None:
    """Put the hook first on PYTHONPATH again, if the user's sitecustomize has put its own folder there."""
    if not os.environ.get("PYTHONPATH", __file__).startswith(os.path.dirname(__file__)):
        from .children import restore_order

        restore_order()


def _watch_exec(name: str) -> None:
    """Wrap `os.execv` or `os.execve`, which the other exec functions call, to keep the hook first on PYTHONPATH."""
    original = getattr(os, name)

    def execute(*args: object, **kwargs: object) -> None:
        try:
            from .children import execute as restoring
        except (ImportError, OSError):  # The program has changed its user or its root, as wrappers do before an exec.
            original(*args, **kwargs)
        else:
            restoring(original, *args, **kwargs)

    execute.__name__ = execute.__qualname__ = name
    execute.__module__, execute.__doc__ = "os", original.__doc__  # pickle finds it by these names.
    if original in os.supports_fd:
        os.supports_fd.add(execute)
    setattr(os, name, execute)


def _run_template(settings: protocol.Settings) -> None:
    """Run this Python as a template of --preload, and return only in a forked worker, which runs the program."""
    if settings.trial_of:
        os._exit(0 if os.getppid() == settings.trial_of else _TEMPLATE_FAILED)
    loaded_at_start = set(sys.modules)
    try:
        from .preload import template

        worker.pass_on(settings.replace(template_channel=0))  # A Python that a library starts is no template.
        template.run(settings.template_channel, loaded_at_start)
        worker.read_settings()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        worker.warn(f"--preload failed with {error!r}; start without it")
        os._exit(_TEMPLATE_FAILED)


def start() -> None:
    """Arrange the patches. A template returns from here only in each forked worker, which then runs the program."""
    worker.read_settings_before_program()
    settings = worker.settings
    if protocol.REDIRECT_PYTHON in os.environ and getattr(sys, "argv", [])[:1] == ["-m"]:
        from .redirect import redirect

        redirect()
    if "CPULAUNCH_WORKER_THREADS" in os.environ:
        _patch_pools()
    if settings.onednn:
        patching.arrange(patching.MATMUL, ["torch"])
    if settings.cache:
        patching.arrange(patching.WEIGHTS, ["onnxruntime"])
    if settings.launcher or settings.template_channel:
        patching.arrange(patching.PORTS, ["socket", "gevent._socket3"])
        patching.arrange(patching.KEEP_ALIVE, ["uvicorn", "aiohttp.web", "http.server"])
        patching.arrange(patching.GRPC_CALLS, ["grpc._server", "grpc.aio._server"])
    if settings.private_port or settings.template_channel:
        patching.arrange(patching.CLIENTS, ["socket", "gevent._socket3", "uvloop"])
    if (settings.listen_port or settings.listen_path) and "LISTEN_FDS" in os.environ:
        _correct_listen_variables()
    patching.arrange(patching.CHILDREN, ["subprocess"])
    _watch_exec("execv")
    _watch_exec("execve")
    if settings.template_channel or settings.trial_of:
        _run_template(settings)
