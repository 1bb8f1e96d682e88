"""Streaming routed experts from the checkpoint, for models that are larger than memory."""
