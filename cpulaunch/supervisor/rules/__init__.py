"""What to do after each event, with no file, clock or process. Start with `step` in lifecycle.py."""
