"""What runs, and when. Policy only: the arrays are the runner's, and nothing here imports MLX."""
