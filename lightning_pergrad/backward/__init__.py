"""Running a plan during one backward pass: from the uses of parameters to factors, and from factors to norms."""
