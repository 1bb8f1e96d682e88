"""The measurements behind `mlxserve bench`."""
