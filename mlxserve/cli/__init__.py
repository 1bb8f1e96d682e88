"""The command line."""

from mlxserve.cli.app import main

__all__ = ["main"]
