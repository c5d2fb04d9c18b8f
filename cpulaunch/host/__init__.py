"""Reads the machine and its processes from /proc and /sys, and changes nothing. Start reading at `machine.py`."""
