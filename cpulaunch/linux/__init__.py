"""System calls, with no policy."""
