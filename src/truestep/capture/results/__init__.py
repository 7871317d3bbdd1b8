"""What a script computes, observed from inside its process so that two runs can be compared."""
