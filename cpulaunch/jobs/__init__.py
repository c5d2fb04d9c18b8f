"""Decides each worker's backend, command and variables, and starts it. Start reading at `prepare.py`."""
