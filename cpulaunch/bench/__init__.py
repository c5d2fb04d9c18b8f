"""This package measures ways to launch a command, for `bench` and `tune`. Each way is an arm, and one run of an arm is
a trial. Start with `results.py`, which holds all that was measured.
"""
