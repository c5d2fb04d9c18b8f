"""The libraries that are safe to import before a fork. tests/peers/test_preload.py shows it for each."""

SAFE = {
    *("numpy", "scipy", "sklearn", "pandas", "numexpr", "PIL"),
    *("torch", "onnxruntime", "tokenizers", "huggingface_hub", "transformers", "sentence_transformers"),
    *("pydantic", "starlette", "fastapi", "flask", "aiohttp", "uvicorn"),
}

# The variables that native code may read as it is loaded, where no template can see it happen.
_BLAS = "OMP_*", "GOMP_*", "KMP_*", "MKL_*", "OPENBLAS_*", "BLIS_*"
READ_NATIVELY = {
    "numpy": (*_BLAS, "NPY_*"),
    "scipy": _BLAS,
    "sklearn": _BLAS,
    "torch": (*_BLAS, "ATEN_*", "DNNL_*", "ONEDNN_*", "TORCH_*", "PYTORCH_*"),
    "onnxruntime": ("ORT_*",),
}

# Once the first module is loaded, nearly every use of it imports the others.
LAZY_PARTS = {
    "transformers.models.auto.modeling_auto": ("transformers.modeling_utils", "transformers.modeling_layers"),
    "transformers.models.auto.tokenization_auto": ("transformers.tokenization_utils_base",),
    "starlette": ("anyio._backends._asyncio",),
    "uvicorn": ("uvicorn.loops.auto", "uvicorn.protocols.http.auto", "uvicorn.protocols.websockets.auto"),
}

# These replace parts of `socket`, `ssl` and `threading`, and must do so before any library has taken the originals.
PATCHERS = "gevent.monkey", "eventlet"
