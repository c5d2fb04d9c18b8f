"""Pure decisions: no files, clock or processes."""
