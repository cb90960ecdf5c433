"""Which worker should take a request."""
