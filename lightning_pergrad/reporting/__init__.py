"""From what was tracked to scalars, TensorBoard summaries and files."""
