"""Whether a folder holds all of a model's weight files."""

from pathlib import Path

WEIGHTS = "model*.safetensors"


def missing_weights(folder: Path) -> str | None:
    """Shards are counted by their names, because converted models often keep a stale index file."""
    present = {file.name for file in folder.glob(WEIGHTS) if file.is_file()}
    if not present:
        return "model.safetensors"
    for name in present:
        first, _, total = name.removesuffix(".safetensors").rpartition("-of-")
        stem, _, number = first.rpartition("-")
        if total.isdigit() and number.isdigit():
            shards = (f"{stem}-{n:0{len(number)}}-of-{total}.safetensors" for n in range(1, int(total) + 1))
            numbered_from_zero = f"{stem}-{0:0{len(number)}}-of-{total}.safetensors" in present
            absent = [shard for shard in shards if shard not in present]
            return absent[0] if absent and not (numbered_from_zero and len(present) >= int(total)) else None
    return None
