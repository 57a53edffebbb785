"""From the results of batches to one table of steps, and from that to the noise scale and the outliers."""
