"""Embedding and reranking models in memory."""
