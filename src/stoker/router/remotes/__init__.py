"""Speaking to one worker, in its own dialect."""
