"""The workers that a router knows, and their health."""
