"""Everything that holds an MLX array: models, the forward pass and sampling."""
