"""`--preload`, inside the user's Python: a template imports a program's libraries, and workers are forked from it."""
