"""Lets all workers map one cached copy of an ONNX model's weights, under `--preload`. Start at `sessions.py`."""
