"""Triton kernels. Each takes sequences of any lengths, and reads nothing back to the host."""
