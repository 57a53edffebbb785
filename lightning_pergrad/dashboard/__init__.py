"""The "Per-sample gradients" tab. Nothing here imports torch."""
