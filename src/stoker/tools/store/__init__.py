"""What `stoker pull`, `list` and `ps` print."""
