"""Pictures. mlx-vlm gives the image processors and vision towers; the language model stays mlx-lm's."""
