"""KServe v2 over HTTP and gRPC, as Triton speaks it."""
