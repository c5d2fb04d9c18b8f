"""`--preload`: a template process imports the program's libraries, and forks the workers. Start at `template.py`."""
