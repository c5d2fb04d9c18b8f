"""This package chooses a launch for `tune`. Start with `search.py`, which finds the fastest, or with `rate_search.py`,
which finds the smallest that holds a rate.
"""
