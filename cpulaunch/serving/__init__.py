"""The workers' ports: who serves, and who gets a connection."""
