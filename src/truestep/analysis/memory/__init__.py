"""A loop's memory: its peak, what grows with the batch, what it keeps, and what a failed step needed."""
