"""The caches of the sequences that share a forward pass."""
