"""Models behind the interfaces that frontends call."""
