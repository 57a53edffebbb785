"""Measuring inside the graphs of `torch.compile`, with the tracer, plans and rules that measure eager code."""
