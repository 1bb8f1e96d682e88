"""Models that propose tokens for the served model to check."""
