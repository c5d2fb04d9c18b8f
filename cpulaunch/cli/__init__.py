"""The command line: options, one file a verb, and rendering."""
