"""Replays recorded traffic through the real balancer, index and scheduler, with no model."""
