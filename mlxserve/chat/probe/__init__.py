"""Learning what a chat template does."""
