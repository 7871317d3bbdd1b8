"""For each transform, a function from its arguments and a sample's form to batch operations."""
