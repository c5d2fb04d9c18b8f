"""The exec layer: decide each worker's backend, command and variables, and start it."""
