"""Turns a machine and a request into a plan, with no files, clock or processes. Start reading at `allocator.py`."""
