"""This package finds the fastest launch for `tune`. Start with `search.py`; `space.py` lists the candidates."""
