"""Keep workers running, and end them with all that they started.

Start with supervisor.py, whose one loop turns what happens into events for rules/ and carries out the answers.
"""
