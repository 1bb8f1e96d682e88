"""The machine, and the calls that exist only on a Mac."""
