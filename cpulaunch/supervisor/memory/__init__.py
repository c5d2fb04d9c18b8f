"""Keep the workers within the memory limit. Start with loading.py, which paces them while they load.

room.py says whether a change fits, and recycling.py replaces a worker that has grown since.
"""
