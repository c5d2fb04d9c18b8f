"""Trials, statistics and reports for `bench` and `tune`."""
