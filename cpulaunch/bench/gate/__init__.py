"""The gate is the regression check of `bench`. Start with `versions.py`, which compares two versions within one run.
`baseline.py` compares a run with stored results.
"""
