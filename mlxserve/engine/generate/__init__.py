"""Generating replies with one model: choosing each step, and recording what came of it."""
