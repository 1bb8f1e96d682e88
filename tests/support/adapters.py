"""A LoRA adapter with random weights, as mlx_lm.lora saves it."""

import json

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

PARAMETERS = {"rank": 4, "scale": 2.0, "dropout": 0.0}


def train(base, folder, seed=0):
    model, _ = mlx_lm.load(str(base))
    model.freeze()
    linear_to_lora_layers(model, 1, PARAMETERS)
    mx.random.seed(seed)
    trained = tree_flatten(model.trainable_parameters())
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: 0.05 * mx.random.normal(array.shape) for name, array in trained}
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"model": str(base), "fine_tune_type": "lora", "num_layers": 1, "lora_parameters": PARAMETERS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
