"""This package reads the options of `bench` and `tune`, and runs their trials. Start with `measuring.py`."""
