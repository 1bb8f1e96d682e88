"""Embedding and reranking models, as their files describe them."""
