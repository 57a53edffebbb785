"""From backward passes to optimizer steps: accumulation, ranks, and keeping our errors away from training."""
