"""Pure decisions, from a machine and a request to a plan: no files, clock or processes."""
