"""The panels of the SVG report."""
