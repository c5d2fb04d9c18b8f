"""Effects: binding, spawning and supervising workers."""
