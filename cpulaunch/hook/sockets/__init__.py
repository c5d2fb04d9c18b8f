"""Patches that let unmodified servers share a port or a Unix socket. Start reading at `ports.py`.

They use `_socket` because this hook and gevent both patch `socket`, and their own calls must bypass those patches.
"""
