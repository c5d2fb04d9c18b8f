"""This package draws the panels of the SVG report. Start with `drawing.py`, which has the shapes that they share."""
