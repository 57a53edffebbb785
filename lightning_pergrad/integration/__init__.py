"""All that knows about Lightning: the callback, and the identity of the samples in a Trainer's batches."""
