"""What `ps` and `doctor` find."""
