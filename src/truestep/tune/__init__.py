"""`truestep tune`: try the edits, check their results, and keep those that are proven faster."""
