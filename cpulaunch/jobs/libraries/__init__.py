"""Chooses the native libraries that a worker preloads, such as an allocator. Start at `native_library.py`."""
