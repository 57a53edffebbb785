"""All that knows about Lightning's and transformers' Trainers, and the samples in the batches of their loaders."""
