"""The default front, in which the kernel hands each connection straight to a worker that the launcher has chosen.

Start with front.py. load_steering.py measures how busy each worker is, and least_busy.py decides from that.
"""
