"""The `pergrad` command."""
