"""This package is the command line, with one file for each verb. Start with `main.py`, and then read `launch.py`."""
