"""Start, signal and reap the workers and their descendants. Start with workers.py."""
