"""Keep workers running, and end them with all that they started."""
