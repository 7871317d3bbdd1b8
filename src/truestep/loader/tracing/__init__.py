"""Follow what a dataset's own __getitem__ does with an index, and do the same to whole batches."""
