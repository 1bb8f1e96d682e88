"""Every change that mlxserve makes to mlx-lm and mlx-vlm. Check each when their pinned versions move."""
