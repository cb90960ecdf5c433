"""The HTTP and gRPC servers, and the APIs that they translate to `stoker.protocol`'s types."""
