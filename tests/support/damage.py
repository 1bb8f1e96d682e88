"""What a broken download, a failing disk or a careless edit does to a checkpoint's files."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from support.generated import places

# No number is large: a config may fairly ask for a million layers, and would then be given them.
_WRONG_VALUES = [None, True, -1, 0, 1, 3, 0.5, float("nan"), "", "7", [], [None], [[1]], {}, {"a": 1}]


def damage(file, chance):
    """Change one file in one way, and say how."""
    ways = [change_a_value] * 3 if file.suffix == ".json" else [_change_a_tensor] * 3
    return f"{file.name}: {chance.choice([*ways, damage_bytes])(file, chance)}"


def damage_bytes(file, chance):
    data = file.read_bytes()
    at = chance.randrange(chance.choice([len(data), min(len(data), 200)]))
    match way := chance.choice(["deleted", "emptied", "cut", "overwritten", "overwritten"]):
        case "deleted":
            file.unlink()
        case "emptied":
            file.write_bytes(b"")
        case "cut":
            file.write_bytes(data[:at])
        case "overwritten":
            file.write_bytes((data[:at] + chance.randbytes(64) + data[at + 64 :])[: len(data)])
    return f"{way} at byte {at}"


def change_a_value(file, chance, section=None):
    whole = [json.loads(file.read_text())]
    holder, key = chance.choice(list(places(whole[0][section] if section else whole)))
    if holder is not whole and chance.random() < 0.2:
        del holder[key]
        change = f"{key} removed"
    else:
        holder[key] = chance.choice(_WRONG_VALUES)
        change = f"{key} set to {holder[key]!r}"
    file.write_text(json.dumps(whole[0]))
    return change


def _change_a_tensor(file, chance):
    tensors = load_file(file)
    name = chance.choice(sorted(tensors))
    tensor = tensors.pop(name)
    changes = {
        "removed": {},
        "renamed": {f"other.{name}": tensor},
        "shortened": {name: np.atleast_1d(tensor)[:-1]},
        "made a scalar": {name: np.array(1, tensor.dtype)},
        "made integers": {name: tensor.astype(np.int8)},
        "zeroed": {name: np.zeros_like(tensor)},
        "filled with NaN": {name: np.full(tensor.shape, np.nan, np.float32)},
        "filled with noise": {
            name: np.frombuffer(chance.randbytes(tensor.nbytes), tensor.dtype).reshape(tensor.shape)
        },
    }
    way = chance.choice(list(changes))
    save_file(tensors | changes[way], file)
    return f"{name} {way}"
