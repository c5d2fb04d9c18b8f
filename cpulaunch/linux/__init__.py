"""Wraps the system calls that the launcher needs, and holds no policy. The files stand alone; start at `libc.py`."""
