"""Batched tensor models behind the Predictor interface."""
