"""The routes that are mlxserve's own."""
