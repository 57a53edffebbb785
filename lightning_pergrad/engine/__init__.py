"""Measuring one batch, from its forward pass to its result."""
