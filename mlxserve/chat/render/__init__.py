"""Fitting messages to a template, and rendering them."""
