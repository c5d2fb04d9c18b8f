"""`cpulaunch map`: spread an input's lines over the workers, and write their answers in order.

Start with job.py, which the supervisor calls. dealer.py gives lines to workers, and endings.py deals with a worker
that has ended. Both take their decisions from rules.py, which is pure.
"""
