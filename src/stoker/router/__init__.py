"""A fleet of workers behind the interfaces that one worker has."""
