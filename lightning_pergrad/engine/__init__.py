"""From one backward pass to factors, and from factors to the results of a step."""
