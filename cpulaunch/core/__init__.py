"""The values that everything shares."""
