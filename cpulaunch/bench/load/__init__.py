"""This package sends requests to a server and finds its capacity. Start with `capacity.py`, which picks the rates."""
