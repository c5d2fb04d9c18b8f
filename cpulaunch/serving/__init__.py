"""The workers as servers: which of them serve, and which gets each connection.

Start with service.py, which is all that the supervisor sees. It observes the workers through readiness/, holds their
ports in sockets/, and directs clients through one of two fronts: kernel/ or haproxy/.
"""
