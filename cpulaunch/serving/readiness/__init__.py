"""Find out whether each worker serves. Start with judge.py, which decides from what observe.py has seen."""
