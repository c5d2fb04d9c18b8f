"""The front of `--balance requests`, `--protocol` and `{port}`, in which HAProxy stands before the workers.

Start with front.py. controller.py gives HAProxy its orders, and jobs/balancing.py writes its configuration.
"""
