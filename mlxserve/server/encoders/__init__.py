"""From a request for embeddings or scores to what the engine runs."""
