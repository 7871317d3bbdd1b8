"""What holds memory, how that grows, and what held it when it ran out. No tensor is kept alive."""
