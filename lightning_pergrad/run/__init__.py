"""One fit, as every way in drives it: from batches through the engine to tables, the run's state and its reports."""
