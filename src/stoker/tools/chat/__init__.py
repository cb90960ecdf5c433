"""`stoker chat`."""
