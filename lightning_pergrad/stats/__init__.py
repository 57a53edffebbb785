"""Statistics, as pure functions of tensors and factors."""
