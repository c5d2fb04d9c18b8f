"""The code that runs inside a worker's Python, where it patches libraries as the program imports them. Read `start.py`.

That Python may be 3.8 and need not have cpulaunch: boot/sitecustomize.py imports this package as `_cpulaunch_hook`.
So its imports are relative, or of the standard library, and before the program starts it leaves no other module loaded.
"""
