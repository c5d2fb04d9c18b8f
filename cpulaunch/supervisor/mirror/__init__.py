"""`--mirror`: a copy of the weights on each NUMA node. Start with mirror.py, whose child runs copying.py."""
