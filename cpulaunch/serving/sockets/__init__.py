"""The listening sockets that the launcher holds for its workers.

Start with ports.py, which says what every kind of port does. addresses.py keeps the ports of one launch.
"""
