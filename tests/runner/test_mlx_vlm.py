"""Architectures that only mlx-vlm has, served by our step and held to mlx-vlm's own forward pass."""

import functools
import shutil

import mlx.core as mx
import pytest
from mlx_vlm.utils import load_model

from mlxserve.config.settings import Settings
from mlxserve.engine.generate import scheduler
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.tensorfile import locate_tensors
from mlxserve.runner.model import Model
from mlxserve.runner.opening import open_model
from mlxserve.runner.sizing import sizes_of
from support import vlm_toys
from support.embedding import edit_json
from support.harness import filler, user
from support.memory_watch import as_a_cpu_frees
from support.stepping import loaded_runner

WITH_OWN_CACHES = ("qwen4_exp", "glm5_next", "deepseek_v4")
LETTERS = {str(token): 30 for token in range(ord("a"), ord("z"))}  # so that no reply ends by itself
FIELDS = {"thinking_budget": 6, "max_tokens": 16, "temperature": 0, "logit_bias": LETTERS, "top_logprobs": 1}


@pytest.fixture(scope="module")
def vlm_toy(tmp_path_factory):
    return functools.cache(lambda *recipe: vlm_toys.build(tmp_path_factory.mktemp("vlm"), *recipe))


@pytest.fixture
def texts(monkeypatch):
    """The tokens of each request that has ended: its prompt, its thought and its answer."""
    texts, finished_event = [], scheduler.finished_event

    def recorded(sequence, **options):
        texts.extend([list(sequence.tokens)] * (not sequence.request.is_prewarm))
        return finished_event(sequence, **options)

    monkeypatch.setattr(scheduler, "finished_event", recorded)
    return texts


def assert_is_mlx_vlms_reply(folder, tokens, reply):
    """One plain pass over the prompt, the cut thought and the answer."""
    model = load_model(folder).language_model
    logits = model(mx.array([tokens[:-1]]), cache=model.make_cache()).logits[0]
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    scored = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    expected = [logprobs[at - 1, tokens[at]].item() for at in range(len(tokens) - len(scored), len(tokens))]
    assert scored == pytest.approx(expected, abs=1e-3) and len(scored) > 3


@pytest.mark.parametrize(
    ("family", "bits", "streams"),
    [
        *((family, None, False) for family in vlm_toys.FAMILIES),
        *((family, 8, True) for family in (*WITH_OWN_CACHES, "cohere2_moe")),
        ("qwen4_exp", None, True),
    ],
)
def test_a_cut_thought_and_a_cached_turn_are_mlx_vlms(serve, vlm_toy, texts, family, bits, streams):
    folder, messages = vlm_toy(family, bits), [user(filler(150))]
    server = serve(folder, stream_experts=streams, prefill_size=64)
    first = server.chat(messages, logprobs=True, **FIELDS)
    assert (first.reasoning_tokens, first.ended_by) == (6, "budget")
    assert_is_mlx_vlms_reply(folder, texts[-1], first)
    server.chat([user("Another conversation comes between.")], logprobs=True, **FIELDS)
    messages += [first.message, user("Why?")]
    second = server.chat(messages, logprobs=True, **FIELDS)
    assert second.cached >= first.total_tokens - 1
    assert_is_mlx_vlms_reply(folder, texts[-1], second)
    assert bool(second["timings"].get("expert_bytes_per_token")) == streams
    assert server.scheduler.abilities.batches == (family not in WITH_OWN_CACHES)


@as_a_cpu_frees
@pytest.mark.parametrize("family", WITH_OWN_CACHES)
def test_weights_contexts_and_passes_take_what_is_reserved(vlm_toy, family):
    checkpoint, before = Checkpoint.read(family, vlm_toy(family, None)), mx.get_active_memory()
    model = Model(checkpoint, Settings())
    assert mx.get_active_memory() - before < 0.05 * model.weight_bytes, "opening reads no weights"
    list(model.load())
    sizes, state, loaded = sizes_of(model), model.new_state(), mx.get_active_memory()
    assert loaded - before == pytest.approx(sizes.weight_bytes, rel=0.05)
    for length in range(256, 1025, 256):
        mx.reset_peak_memory()
        model.prefill(mx.arange(256)[None], state)
        state.shrink_windows()
        reserved = sizes.context.of(length) + sizes.snapshot.of(length) + sizes.pass_bytes(256, length)
        assert mx.get_peak_memory() - loaded <= reserved
    assert 0.6 * sizes.context.of(length) < state.size <= sizes.context.of(length)


@pytest.mark.parametrize("bits", [None, 8])
def test_streaming_leaves_the_ngram_tables_on_disk_too(vlm_toy, bits):
    checkpoint = Checkpoint.read("toy", vlm_toy("qwen4_exp", bits))
    sizes = {name: at.size for name, at in locate_tensors(checkpoint.weight_files[0]).items()}
    others = sum(size for name, size in sizes.items() if "switch_mlp" not in name and "shards" not in name)
    model = open_model(checkpoint, Settings(stream_experts=True))
    assert model.weight_bytes == others + model.experts.size


def test_an_ngram_table_that_is_stored_in_one_piece_stays_on_disk(vlm_toy, tmp_path):
    sharded, folder = vlm_toy("qwen4_exp", None), tmp_path / "joined"
    weights = mx.load(str(sharded / "model.safetensors"))
    names = sorted(name for name in weights if "shards" in name)
    weights[names[0].replace("shards.0.", "")] = mx.concatenate([weights.pop(name) for name in names])
    mx.save_safetensors(
        str(shutil.copytree(sharded, folder) / "model.safetensors"), weights, {"format": "mlx"}
    )
    models = [
        loaded_runner(Checkpoint.read("toy", each), stream_experts=True).model for each in (sharded, folder)
    ]
    first, second = (model.forward(mx.arange(20)[None], model.new_state().caches) for model in models)
    assert models[0].weight_bytes == models[1].weight_bytes and mx.array_equal(first, second)


@pytest.mark.parametrize("family", WITH_OWN_CACHES)
def test_inspect_tells_of_the_fallback_from_the_headers_alone(cli, vlm_toy, tmp_path, family):
    """A model that is not downloaded is inspected with zeros for its weights."""
    folder = shutil.copytree(vlm_toy(family, None), tmp_path / "model")
    weights = folder / "model.safetensors"
    header = min(at.offset for at in locate_tensors(weights).values())
    weights.write_bytes(weights.read_bytes()[:header].ljust(weights.stat().st_size, b"\0"))
    said = cli("inspect", folder, "--stream-experts").stdout
    assert "mlx-vlm" in said and "requests take turns, with no drafts and no disk cache" in said


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("llada2_moe", "llada2_moe is not an autoregressive"),
        ("diffusion_gemma", "diffusion_gemma is not an autoregressive"),
        ("yolo11", "no language model"),
        ("../nonsense", "no language model"),
    ],
)
def test_what_cannot_run_is_refused_by_name(serve, small_toy, tmp_path, family, cause):
    edit_json(shutil.copytree(small_toy(), tmp_path / "model") / "config.json", model_type=family)
    with pytest.raises(MlxserveError, match=cause):
        serve(tmp_path / "model")


def test_a_model_that_looks_ahead_is_refused_as_it_loads(vlm_toy, monkeypatch):
    forward = Model.forward
    monkeypatch.setattr(
        Model, "forward", lambda model, inputs, caches: forward(model, inputs[:, ::-1], caches)
    )
    with pytest.raises(MlxserveError, match="k2_horizon is not autoregressive"):
        loaded_runner(Checkpoint.read("toy", vlm_toy("k2_horizon", None)))


def test_without_the_extra_the_error_has_the_command_that_adds_it(serve, vlm_toy, monkeypatch):
    monkeypatch.setattr("mlxserve.system.extras.lacks_mlx_vlm", lambda: True)
    with pytest.raises(MlxserveError, match=r"lacks its architecture \(qwen4_exp\).*pip install mlx-vlm=="):
        serve(vlm_toy("qwen4_exp", None))
