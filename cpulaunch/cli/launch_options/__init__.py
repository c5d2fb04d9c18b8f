"""This package defines the launch options and turns them into settings. Start with the table in `options.py`."""
