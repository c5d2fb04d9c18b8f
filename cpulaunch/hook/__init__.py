"""What runs inside a worker's Python, which may be 3.8 and need not have cpulaunch.

There boot/sitecustomize.py imports this package as `_cpulaunch_hook`. So its imports are relative, or of the standard
library.
"""
