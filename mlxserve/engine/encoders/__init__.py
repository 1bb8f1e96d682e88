"""Embedding and reranking beside the chat models: a queue of its own, and no cache or sampler."""
