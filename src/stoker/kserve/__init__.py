"""KServe v2's messages as Triton defines them, for servers and for clients."""
