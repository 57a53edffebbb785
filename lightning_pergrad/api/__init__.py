"""`capture`, `verify` and `jacobian`."""
