"""Speed and memory, as ratios to the fastest peer in the same run."""
