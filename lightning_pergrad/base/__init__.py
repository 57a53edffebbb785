"""What every other folder builds on: reasons, the containment of errors, and the private names of other libraries."""
