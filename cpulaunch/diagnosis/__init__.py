"""This package finds running workers, samples them and says what slows them, for `ps`. Start with `findings.py`."""
