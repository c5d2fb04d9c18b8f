"""The values that pass between the layers. Start with model.py; supervision.py has the state of a running launch."""
