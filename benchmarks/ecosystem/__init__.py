"""Real libraries, each trained with the callback and without."""
