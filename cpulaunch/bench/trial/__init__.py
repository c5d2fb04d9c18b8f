"""This package runs one launch and measures its speed, CPU time and memory. Start with `trial.py`."""
