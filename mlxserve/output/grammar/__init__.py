"""Structured output, enforced by llguidance."""
