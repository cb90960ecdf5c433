"""What runs a model's step, and the choice among them."""
