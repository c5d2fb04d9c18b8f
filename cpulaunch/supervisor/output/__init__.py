"""Carry what the workers and the launcher print, without ever blocking. Start with output.py."""
