"""A fleet of workers behind one Generator."""
