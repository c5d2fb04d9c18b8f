"""Have ONNX Runtime map a model's weights from the cache, so that all workers share one copy.

It ordinarily optimises the graph and packs the weights for its kernels on the heap of each process. It can also save
the result, and it maps the weights of a model that was saved so.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import json
import os
import weakref
from typing import Any, Callable

from .. import worker
from . import onnx_file, weight_cache

_FORMAT = 1  # Raise it when entries change.
_OLDEST = 1, 21  # the first release that saves packed weights
_SMALLEST = 4 << 20
_GRAPH = "model.onnx"
_FATAL_ONLY = 4

_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}  # The second is in the CPU build, and runs no node.
_POSITIONAL = "providers", "provider_options"  # InferenceSession's arguments after the options
# The methods of SessionOptions that can be repeated on a copy. The first is for entries, which are listed below.
_ADD_ENTRY = "add_session_config_entry"
_REPEATABLE = _ADD_ENTRY, "add_free_dimension_override_by_name", "add_free_dimension_override_by_denotation"
# Beginnings of the names of fields, entries and variables that leave the graph alone. They are not in the key.
_NEUTRAL = (
    *("intra_op_", "inter_op_", "log", "enable_profiling", "profile_", "enable_cpu_mem_arena"),
    *("session.intra_op", "session.inter_op", "session.dynamic_block_base", "session.force_spinning_stop"),
    *("ORT_INTRA_OP_", "ORT_INTER_OP_"),
)
# Beginnings of the other entries that hold for a saved model as for its source.
_KEYED = (
    *("optimization.", "mlas.", "session.qdq", "session.x64quantprecision", "session.set_denormal_as_zero"),
    *("session.disable_quant_qdq", "session.disable_double_qdq_remover", "session.enable_quant_qdq_cleanup"),
    *("session.use_env_allocators", "session.use_device_allocator_for_initializers", "session.load_model_format"),
    *("session.strict_shape_type_inference", "session.allow_released_opsets_only", "session.disable_prepacking"),
)
# The lines of /proc/cpuinfo that name the CPU and its instructions: x86, Arm, then POWER, s390 and RISC-V.
_CPU_LINES = {
    *("vendor_id", "cpu family", "model", "model name", "flags"),
    *("CPU implementer", "CPU part", "Features"),
    *("cpu", "features", "isa"),
}

_WITHOUT = "run without --preload"

# SessionOptions cannot be asked what was added to it, so these are the calls made on each: name, arguments, keywords.
_calls: weakref.WeakKeyDictionary[Any, list[tuple[str, tuple[Any, ...], dict[str, Any]]]] = weakref.WeakKeyDictionary()
_warned: set[str] = set()


class _Unshareable(Exception):
    """A model's weights cannot be shared. The message gives the cause and the remedy."""


def _record_calls(options_type: Any) -> None:
    def recording(name: str) -> Callable[..., Any]:
        method = getattr(options_type, name)

        @functools.wraps(method)
        def recorded(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(self, *args, **kwargs)
            with contextlib.suppress(TypeError, KeyError):  # Such options stay unknown, and are not shared.
                if name == "__init__":
                    _calls[self] = []
                elif name in _REPEATABLE:
                    _calls[self].append((name, args, kwargs))
                else:
                    _calls[self].append((name, (), {}))  # The arguments may be large.
            return result

        return recorded

    for name in list(vars(options_type)):
        if name == "__init__" or name.startswith(("add_", "register_", "set_")):
            setattr(options_type, name, recording(name))


class _Options:
    """What the program put in a SessionOptions, from which to make copies."""

    def __init__(self, module: Any, options: Any) -> None:
        self._type, self._levels = module.SessionOptions, module.GraphOptimizationLevel
        if options is None:
            options = self._type()
        if options not in _calls:
            raise _Unshareable("its options are of unknown origin; make them with SessionOptions()")
        if options.optimized_model_filepath:
            raise _Unshareable("the program sets optimized_model_filepath; leave that unset")
        names = [name for name, value in vars(self._type).items() if isinstance(value, property)]
        self.fields = {name: getattr(options, name) for name in names}
        self._calls = list(_calls[options])
        for method, args, kwargs in self._calls:
            if method not in _REPEATABLE or kwargs:
                raise _Unshareable(f"the program calls {method}; do without it, or {_WITHOUT}")
            if method == _ADD_ENTRY and not args[0].startswith(_NEUTRAL + _KEYED):
                raise _Unshareable(f"the program sets {args[0]}; leave that unset, or {_WITHOUT}")

    def key(self) -> object:
        fields = {name: value for name, value in self.fields.items() if not name.startswith(_NEUTRAL)}
        calls = [call for call in self._calls if call[0] != _ADD_ENTRY or not call[1][0].startswith(_NEUTRAL)]
        return fields, calls

    def copy(self, **changes: object) -> Any:
        options = self._type()
        for name, value in {**self.fields, **changes}.items():
            setattr(options, name, value)
        for method, args, _ in self._calls:
            getattr(options, method)(*args)
        return options

    def for_saved_model(self) -> Any:
        """Return options that load a saved model without optimising it again, which could change the results."""
        return self.copy(graph_optimization_level=self._levels.ORT_DISABLE_ALL)


class _Model:
    """A model as the program names it, and the files that hold it."""

    def __init__(self, source: Any) -> None:
        self.source: str | bytes = os.fspath(source) if isinstance(source, os.PathLike) else source
        self.is_ort_format = False
        self._files: list[str] = []
        if isinstance(self.source, bytes):
            self.size, self.is_ort_format = len(self.source), self.source[4:8] == b"ORTM"
            return
        if not os.path.isfile(self.source):  # What we read from a pipe would be lost to the ordinary load.
            self.size = 0
            return
        self._files.append(self.source)
        with open(self.source, "rb") as file:
            start = file.read(_SMALLEST)
            self.is_ort_format = start[4:8] == b"ORTM" or self.source.endswith(".ort")
            # The search is much quicker than the walk.
            if not self.is_ort_format and (len(start) == _SMALLEST or b"location" in start):
                self._files += [os.path.join(os.path.dirname(self.source), name) for name in onnx_file.data_files(file)]
        self.size = sum(map(os.path.getsize, self._files))

    def key(self) -> object:
        """Return digests of the model's files. Sizes and times would miss a write through a mapping."""
        if isinstance(self.source, bytes):
            if onnx_file.data_files(io.BytesIO(self.source)):
                raise _Unshareable("it is given as bytes and has external data; pass its path")
            return [(".", hashlib.sha256(self.source).hexdigest())]
        # Where links lead counts too, because ONNX Runtime refuses data outside the model's folder.
        home = os.path.realpath(self.source)
        return [(os.path.relpath(os.path.realpath(path), home), weight_cache.digest(path)) for path in self._files]


def _cpu() -> list[str]:
    with open("/proc/cpuinfo") as lines:
        return sorted({line for line in lines if line.partition(":")[0].strip() in _CPU_LINES})


def _key(module: Any, content: object, options: _Options, keywords: dict[str, Any]) -> str:
    library = module.__version__, module.get_build_info(), os.uname().machine
    variables = [item for item in os.environ.items() if item[0].startswith(("ORT_", "MLAS_"))]
    variables = sorted(item for item in variables if not item[0].startswith(_NEUTRAL))
    providers = keywords.get("providers") or ["CPUExecutionProvider"], keywords.get("provider_options")
    disabled = sorted(keywords.get("disabled_optimizers") or ())
    parts = _FORMAT, library, _cpu(), variables, content, options.key(), providers, disabled
    return hashlib.sha256(json.dumps(parts, default=repr, sort_keys=True).encode()).hexdigest()


def _check_keywords(keywords: dict[str, Any]) -> None:
    if keywords.get("read_config_from_model") or os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1":
        raise _Unshareable("its options are read from the model; set them in SessionOptions")
    for name, value in keywords.items():
        if hasattr(value, "__next__"):  # It can be read only once.
            raise _Unshareable(f"{name} is an iterator; pass a list")
    for provider in keywords.get("providers") or ():
        name = provider[0] if isinstance(provider, tuple) else provider
        if name not in _PROVIDERS:
            raise _Unshareable(f"the program asks for {name}; ask for CPUExecutionProvider alone, or {_WITHOUT}")


def _describe(session: Any) -> object:
    arguments = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    metadata = session.get_modelmeta()
    return (
        [[(argument.name, argument.type, argument.shape) for argument in group] for group in arguments],
        {name: getattr(metadata, name) for name in dir(metadata) if not name.startswith("_")},
    )


def _release_freed_memory() -> None:
    """Return free heap memory to the kernel. Packing leaves much of it, and so does a load from the cache."""
    with contextlib.suppress(ImportError, OSError, AttributeError):  # musl has no such function
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)


class _Sharer:
    """Makes sessions from the cache with the library's own `InferenceSession.__init__`."""

    def __init__(self, module: Any) -> None:
        self._module, self._initialize = module, module.InferenceSession.__init__

    def _try(self, source: str | bytes, options: Any, keywords: dict[str, Any]) -> object:
        """Make a silent trial session, and return its inputs, outputs and metadata."""
        options.log_severity_level, options.enable_profiling = _FATAL_ONLY, False
        session = object.__new__(self._module.InferenceSession)
        self._initialize(session, source, options, **{**keywords, "enable_fallback": False})
        return _describe(session)

    def _pack(
        self, model: _Model, content: object, options: _Options, keywords: dict[str, Any], folder: str
    ) -> dict[str, Any]:
        graph, unaligned = os.path.join(folder, _GRAPH), os.path.join(folder, "unaligned")
        saving = options.copy(optimized_model_filepath=graph)
        for name, value in (
            ("session.optimized_model_external_initializers_file_name", os.path.basename(unaligned)),
            ("session.save_external_prepacked_constant_initializers", "1"),
        ):
            saving.add_session_config_entry(name, value)
        shown = self._try(model.source, saving, keywords)
        if _Model(model.source).key() != content:
            raise _Unshareable("it changed while it was read; reload once it is complete")

        # Under a name of its own, the data can never be paired with the graph of an entry that it replaces.
        data = os.path.join(folder, f"{os.urandom(8).hex()}.weights")
        with open(graph, "rb") as file, open(unaligned, "a+b") as source, open(data, "wb") as target:
            aligned = onnx_file.align(file.read(), source, target)
        os.unlink(unaligned)
        with open(graph, "wb") as target:
            target.write(aligned)

        if os.path.getsize(data) > weight_cache.LIMIT:
            refusal = "it is too large for the cache"
        elif self._try(graph, options.for_saved_model(), keywords) != shown:
            refusal = "saving it changes its inputs, outputs or metadata"
        else:
            return {}
        os.unlink(graph)
        os.unlink(data)
        return {"refusal": refusal}  # Stored, so that no other worker packs it in vain.

    def load(self, session: Any, source: Any, given_options: Any, keywords: dict[str, Any]) -> bool:
        """Initialise the session from the cache, or return False if the model is too small to be worth it."""
        model = _Model(source)
        if model.size < _SMALLEST:
            return False
        if _release(self._module) < _OLDEST:
            raise _Unshareable(f"onnxruntime {self._module.__version__} cannot save them; install 1.21 or later")
        if model.is_ort_format:
            raise _Unshareable("it is in the ORT format; load the .onnx file")
        if model.size > weight_cache.LIMIT:
            raise _Unshareable(f"it is too large for the cache; {_WITHOUT}")
        _check_keywords(keywords)
        options = _Options(self._module, given_options)
        content = model.key()
        key = _key(self._module, content, options, keywords)
        pack = functools.partial(self._pack, model, content, options, keywords)
        try:
            entry, facts = weight_cache.get(key, model.size, pack)
            if "refusal" in facts:
                raise _Unshareable(f"{facts['refusal']}; {_WITHOUT}")
            self._initialize(session, os.path.join(entry, _GRAPH), options.for_saved_model(), **keywords)
        finally:
            _release_freed_memory()

        # The program sees what it passed, and `set_providers` makes an ordinary session from that.
        session.get_session_options().graph_optimization_level = options.fields["graph_optimization_level"]
        session._sess_options_initial = given_options
        if isinstance(model.source, bytes):
            session._model_path, session._model_bytes = None, model.source
        else:
            session._model_path = model.source
        return True


def _release(module: Any) -> tuple[int, ...]:
    return tuple(map(int, module.__version__.split(".")[:2]))


def _explain(source: Any, error: Exception) -> str:
    name = "a model" if isinstance(source, bytes) else os.fspath(source)
    cause = " ".join(str(error).split())
    cache = worker.settings.cache
    if isinstance(error, TimeoutError):
        cause += "; reload once it has finished"
    elif isinstance(error, OSError):
        cause += f"; check that {cache} is writable and has room, or {_WITHOUT}"
    elif not isinstance(error, _Unshareable):  # The library reports a full disk as it does a model it cannot save.
        cause += f"; check that {cache} has room, try a newer onnxruntime, or {_WITHOUT}"
    return f"this worker keeps its own copy of the weights of {name}: {cause}"


def _patch_onnxruntime(module: Any) -> None:
    original, sharer = module.InferenceSession.__init__, _Sharer(module)

    @functools.wraps(original)
    def sharing(self: Any, path_or_bytes: Any, sess_options: Any = None, *args: Any, **kwargs: Any) -> None:
        warning = ""
        if isinstance(path_or_bytes, (str, bytes, os.PathLike)):
            try:
                keywords = dict(**dict(zip(_POSITIONAL, args)), **kwargs)
                if len(args) <= len(_POSITIONAL) and sharer.load(self, path_or_bytes, sess_options, keywords):
                    return
            except Exception as error:
                warning = _explain(path_or_bytes, error)
        # If the fault is the model's or the program's, this raises it as usual, and there is nothing to add.
        original(self, path_or_bytes, sess_options, *args, **kwargs)
        if warning and warning not in _warned:
            _warned.add(warning)
            worker.warn(warning)

    _record_calls(module.SessionOptions)
    module.InferenceSession.__init__ = sharing


PATCHES = {"onnxruntime": _patch_onnxruntime}
