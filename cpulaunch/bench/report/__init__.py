"""This package turns results into tables, Markdown and SVG. Start with `summary.py`, which all formats use."""
