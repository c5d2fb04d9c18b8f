"""Chooses the native libraries that a worker preloads, and its speed-ups. Start at `native_library.py`."""
