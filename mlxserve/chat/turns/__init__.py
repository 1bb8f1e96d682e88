"""Recognising our own turns when a client sends them back."""
