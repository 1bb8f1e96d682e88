"""Models that propose tokens for the served model, the target, to check. `base.py` has their interface."""
