"""Size the thread pools that no variable reaches. Only what the program leaves unset is filled in."""

from __future__ import annotations

import functools
import numbers
import os
import sys
from typing import Any, Callable

from .worker import warn


def _threads(variable: str = "") -> int:
    """Return the count in the library's own variable, or else the worker's; 0 if neither holds one."""
    for name in variable, "CPULAUNCH_WORKER_THREADS":
        text = os.environ.get(name, "")
        if text.isdecimal() and len(text) < 6:
            return int(text)
    return 0


def _patch_onnxruntime(module: Any) -> None:
    if tuple(map(int, module.__version__.split(".")[:2])) >= (1, 29):
        return  # It reads the variables itself.
    original, options_type = module.InferenceSession.__init__, module.SessionOptions

    @functools.wraps(original)
    def sized(self: Any, path_or_bytes: Any, sess_options: Any = None, *args: Any, **kwargs: Any) -> None:
        if sess_options is None:
            sess_options = options_type()
        if isinstance(sess_options, options_type):
            for field in "intra_op_num_threads", "inter_op_num_threads":
                if not getattr(sess_options, field):
                    setattr(sess_options, field, _threads(f"ORT_{field.upper()}"))
        original(self, path_or_bytes, sess_options, *args, **kwargs)

    module.InferenceSession.__init__ = sized


def _patch_duckdb(module: Any) -> None:
    """Give `duckdb.connect` a thread count. Leave `duckdb.sql` alone: opening its connection would break a fork."""
    original, threads = module.connect, _threads()
    if not threads:
        return

    @functools.wraps(original)
    def sized(*args: Any, **kwargs: Any) -> Any:
        config = args[2] if len(args) > 2 else kwargs.get("config", {})
        if isinstance(config, dict) and not {"threads", "worker_threads"} & {str(key).lower() for key in config}:
            try:
                return original(*args[:2], **{**kwargs, "config": {**config, "threads": threads}})
            except module.Error:
                pass  # Such as a database that is already open with other settings. The program's own call decides.
        return original(*args, **kwargs)

    module.connect = sized


def _patch_torch(module: Any) -> None:
    """Set torch's inter-op thread count just before that pool may start, since torch accepts a count only once."""
    native, threads = module._C, _threads()
    if not threads:
        return
    real_get, real_set = module.get_num_interop_threads, module.set_num_interop_threads
    starters = [(native, "fork"), (native.ScriptFunction, "__call__"), (native.ScriptMethod, "__call__")]
    originals = [(owner, name, vars(owner)[name]) for owner, name in starters]
    decided_by: list[str] = []

    def restore_originals(who: str) -> None:
        decided_by.append(who)
        for owner, name, original in originals:
            setattr(owner, name, original)

    def starter(original: Callable[..., Any]) -> Callable[..., Any]:
        def first_use(*args: Any, **kwargs: Any) -> Any:
            if not decided_by:
                restore_originals("hook")
                try:
                    real_set(threads)
                except RuntimeError:
                    decided_by[0] = "native code"
            return original(*args, **kwargs)

        return first_use

    @functools.wraps(real_get)
    def get_num_interop_threads() -> Any:
        return real_get() if decided_by else threads

    @functools.wraps(real_set)
    def set_num_interop_threads(count: int) -> None:
        if decided_by[:1] != ["hook"]:
            real_set(count)
            restore_originals("program")
        elif count != threads:
            warn(f"torch's inter-op pool already has {threads} threads; set it before the first TorchScript call")

    for owner, name in starters:
        setattr(owner, name, starter(getattr(owner, name)))
    module.get_num_interop_threads, module.set_num_interop_threads = get_num_interop_threads, set_num_interop_threads


def _patch_numba(module: Any) -> None:
    """Cap `numba.set_num_threads` at the pool's size, since numba refuses a count that suits the whole machine."""
    ufunc = module.np.ufunc
    original, parallel = module.set_num_threads, ufunc.parallel

    @functools.wraps(original)
    def set_num_threads(n: Any) -> None:
        original(min(n, parallel.NUM_THREADS) if isinstance(n, numbers.Integral) else n)

    def compiled(n: Any) -> Any:
        ceiling = parallel.NUM_THREADS
        return lambda n: original(min(n, ceiling))

    compiled.__annotations__.clear()  # numba wants the same signature as the lambda's.
    module.extending.overload(set_num_threads)(compiled)
    module.set_num_threads = ufunc.set_num_threads = parallel.set_num_threads = set_num_threads


def _patch_joblib(backends: Any) -> None:
    """Cap the count from which a negative `n_jobs` counts back. The program's `joblib.cpu_count()` is unchanged."""
    original = backends.cpu_count
    backends.cpu_count = lambda *args, **kwargs: min(original(*args, **kwargs), _threads() or sys.maxsize)


def _patch_openvino(module: Any) -> None:
    """Set the CPU device's default thread count, which `set_property` or a model's own config can replace."""
    original = module.Core.__init__

    @functools.wraps(original)
    def sized(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        threads = _threads()
        if not threads:
            return
        defaults = {"INFERENCE_NUM_THREADS": str(threads)}
        if threads < len(os.sched_getaffinity(0)):
            # It would take the mask's first CPUs, which under a quota are the same in every container.
            defaults["ENABLE_CPU_PINNING"] = "NO"
        try:
            self.set_property("CPU", defaults)
        except RuntimeError as error:
            warn(f"cannot size the pool of openvino ({error!r}); set its thread count in the program")

    module.Core.__init__ = sized


_LLAMA_COUNTS = "n_threads", "n_threads_batch"


def _patch_llama_cpp(module: Any) -> None:
    import inspect

    original = module.Llama.__init__
    signature = inspect.signature(original)
    counts = [name for name in _LLAMA_COUNTS if name in signature.parameters]

    @functools.wraps(original)
    def sized(*args: Any, **kwargs: Any) -> None:
        for name in counts:
            is_positional = name in list(signature.parameters)[: len(args)]  # Older releases allow that.
            if not is_positional and not kwargs.get(name):
                kwargs[name] = _threads("LLAMA_ARG_THREADS") or None
        original(*args, **kwargs)

    module.Llama.__init__ = sized


def _patch_llama_cpp_server(module: Any) -> None:
    """Replace the server's default thread counts, which `Llama` would take for the program's own choice."""
    threads = _threads("LLAMA_ARG_THREADS")
    if not threads:
        return
    for settings in module.ModelSettings, module.Settings:
        for name in _LLAMA_COUNTS:
            settings.model_fields[name].default = threads
        settings.model_rebuild(force=True)


PATCHES = {
    "onnxruntime": _patch_onnxruntime,
    "duckdb": _patch_duckdb,
    "torch": _patch_torch,
    "numba": _patch_numba,
    "joblib._parallel_backends": _patch_joblib,
    "openvino": _patch_openvino,
    "llama_cpp": _patch_llama_cpp,
    "llama_cpp.server.settings": _patch_llama_cpp_server,
}
