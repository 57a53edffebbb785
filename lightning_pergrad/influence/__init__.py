"""Which training samples taught a prediction, and which hurt it."""
