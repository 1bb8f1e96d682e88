"""A vision tower in a file of its own, as in OptiQ's conversions."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from mlxserve.config.settings import Settings
from mlxserve.models import catalog
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.vision import find_vision
from support.vision_toys import gemma, gemma3

NAME, PLACE = "team/seer", "optiq/optiq_vision.safetensors"
ASKED = gemma.CONVERSATIONS["one picture"]
RECORDED = json.loads(gemma.RECORD.read_text())["gemma3"]["one picture"]
PROJECTION = "multi_modal_projector.mm_input_projection_weight"


def split(folder, named_by="config", place=PLACE):
    weights = load_file(gemma3.build(folder) / "model.safetensors")
    tower = {name: weights.pop(name) for name in list(weights) if not name.startswith("language_model.")}
    (folder / place).parent.mkdir(exist_ok=True)
    save_file(tower, folder / place)
    save_file(weights, folder / "model.safetensors")
    if named_by == "config":
        config = json.loads((folder / "config.json").read_text()) | {"optiq_vision": {"sidecar": place}}
        (folder / "config.json").write_text(json.dumps(config))
    else:
        index = {"weight_map": dict.fromkeys(weights, "model.safetensors") | dict.fromkeys(tower, place)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def ask(server):
    return server.chat(ASKED, logprobs=True, top_logprobs=5, max_tokens=gemma.REPLY_TOKENS)


def inspect(cli, name):
    return json.loads(cli("inspect", str(name), "--json").stdout)


@pytest.mark.parametrize(("named_by", "place"), [("config", PLACE), ("index", "tower.safetensors")])
def test_inspect_counts_it_and_pull_fetches_it(hub, cli, serve, named_by, place):
    published = split(hub.root / NAME, named_by, place)
    shutil.copy(published / place, published / "unnamed.safetensors")
    before = inspect(cli, NAME)
    assert place not in hub.sent
    assert before["vision"]["weight_bytes"] == sum(
        each.nbytes for each in load_file(published / place).values()
    )
    assert before["size_bytes"] == sum((published / at).stat().st_size for at in ("model.safetensors", place))
    cli("pull", NAME)
    after, folder = inspect(cli, NAME), catalog.locate(NAME, Settings()).folder
    assert (after["vision"], after["size_bytes"]) == (before["vision"], before["size_bytes"])
    assert "unnamed.safetensors" not in hub.sent
    assert ask(serve(folder)).top_logprobs == pytest.approx(RECORDED["top_logprobs"], abs=1e-3)


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_bytes(b"cut")])
def test_without_it_the_model_reads_text_until_pull_repairs_it(hub, cli, damage):
    split(hub.root / NAME)
    cli("pull", NAME)
    damage(catalog.locate(NAME, Settings()).folder / PLACE)
    broken = catalog.locate(NAME, Settings())
    assert f"{PLACE}, which is missing or damaged" in find_vision(broken, Settings()).reason
    cli("pull", NAME)
    assert broken.files.first_changed() == broken.folder / PLACE
    assert find_vision(catalog.locate(NAME, Settings()), Settings()).files == (broken.folder / PLACE,)


@pytest.mark.parametrize("named_by", ["config", "index"])
@pytest.mark.parametrize("place", ["../out.safetensors", "{}/out.safetensors", "tower.bin"])
def test_only_a_safetensors_file_within_the_folder_counts(tmp_path, named_by, place):
    checkpoint = Checkpoint.read(NAME, split(tmp_path / "seer", named_by, place.format(tmp_path)))
    assert checkpoint.tower_files == ()
    assert "not a safetensors file in its folder" in find_vision(checkpoint, Settings()).reason


def test_another_tower_misses_stored_pictures_and_keeps_stored_text(serve, tmp_path):
    folder = split(tmp_path / "seer")
    messages = [{"role": "system", "content": "x" * 1100}, *ASKED]

    def after_a_restart():
        server = serve(folder)
        reply = server.chat(messages, logprobs=True, top_logprobs=5, max_tokens=1)
        server.stop()
        return reply

    first, same = after_a_restart(), after_a_restart()
    tower = load_file(folder / PLACE)
    save_file(tower | {PROJECTION: -tower[PROJECTION]}, folder / PLACE)
    changed = after_a_restart()
    assert 1100 < changed.cached < 1150 < same.cached
    assert changed.top_logprobs != pytest.approx(first.top_logprobs, abs=0.05)


def test_inspect_does_not_promise_a_tower_that_cannot_load(cli, tmp_path):
    folder = split(tmp_path / "seer")
    save_file(
        {name: each for name, each in load_file(folder / PLACE).items() if name != PROJECTION}, folder / PLACE
    )
    vision = inspect(cli, folder)["vision"]
    assert not vision["sees"] and "Missing 1 parameters" in vision["explanation"]
