"""This package prints tables, maps of the cores and the plan of `--dry-run`. Start with `maps.py`."""
