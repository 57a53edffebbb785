"""What is remembered across steps: the noise scale, outliers and a score for each sample."""
