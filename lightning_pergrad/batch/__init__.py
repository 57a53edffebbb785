"""What a batch holds, and which example owns each of its rows."""
