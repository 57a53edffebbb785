"""Which example each element of a tensor belongs to, established by following the forward pass."""
