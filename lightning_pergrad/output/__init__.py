"""From what was tracked to scalars, TensorBoard's events, the console and the run's folder, and back again."""
