"""From an autograd graph to a frozen plan for measuring it."""
