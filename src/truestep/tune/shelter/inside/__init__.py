"""What runs in the shelter's own processes. They import this folder alone, and so start in milliseconds."""
