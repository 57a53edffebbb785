"""What the steps show of each sample: its score, its cause, its neighbours and its preview."""
