"""Embedders and rerankers with random weights, in the layouts that are published, and what to ask them.

record.py imports this where there is no MLX. Run it again after any change in this folder.
"""

import json
from pathlib import Path

from safetensors.numpy import save_file

from support.encoder_toys import networks, vocabularies
from support.encoder_toys.networks import HIDDEN, INNER, Weights
from support.encoder_toys.texts import LONG_QUERY, QUERY, TEXTS

__all__ = ["EMBEDDERS", "LONG_QUERY", "QUERY", "RECORD", "RERANKERS", "TEXTS", "build"]

RECORD = Path(__file__).with_name("recorded.json")
EMBEDDERS = (
    "bert", "bert_dense", "xlm_roberta", "modernbert", "modernbert_v5", "mpnet", "nomic", "nomic_v5", "qwen3",
    "gemma", "gemma_v5",
)  # fmt: skip
RERANKERS = ("bert_reranker", "xlm_roberta_reranker", "modernbert_reranker", "qwen3_reranker")

_POOLINGS = (
    "cls_token",
    "mean_tokens",
    "max_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_TANH = "torch.nn.modules.activation.Tanh"
_IDENTITY = "torch.nn.modules.linear.Identity"


def build(folder: Path, kind: str) -> Path:
    """Write the checkpoint of one of EMBEDDERS or RERANKERS."""
    v5 = kind.endswith("_v5")
    match kind:
        case "bert":
            _model(folder, vocabularies.bert(), 128, networks.bert)
            _modules(folder, "cls_token", length=96)
        case "bert_dense":
            _model(folder, vocabularies.bert(cased=True), 128, networks.bert)
            dense = [(HIDDEN, 32, True, _TANH)]
            _modules(folder, "mean_tokens", length=96, lower=True, dense=dense, normalize=False)
        case "xlm_roberta":
            _model(folder, vocabularies.xlm_roberta(), 128, networks.xlm_roberta)
            _modules(folder, "mean_tokens")
        case "modernbert" | "modernbert_v5":
            _model(folder, vocabularies.modernbert(), 128, networks.modernbert, v5=v5)
            _modules(folder, "mean_tokens", length=128)
        case "mpnet":
            _model(folder, vocabularies.mpnet(), 128, networks.mpnet)
            _modules(folder, "mean_tokens", length=128)
        case "nomic" | "nomic_v5":
            _model(folder, vocabularies.bert(), 128, networks.nomic, v5=v5)
            _modules(folder, "mean_tokens", length=128, normalize=not v5)
        case "qwen3":
            # As in the real one, the tokenizer claims more than the model has positions for.
            _model(folder, vocabularies.qwen3(closed=True), 512, networks.qwen3, prefix="", positions=128)
            _modules(folder, "lasttoken", prompts={"query": "Instruct: Find it\nQuery:", "document": ""})
        case "gemma" | "gemma_v5":
            _model(folder, vocabularies.gemma(), 128, networks.gemma, v5=v5)
            dense = [(HIDDEN, INNER, False, _IDENTITY), (INNER, HIDDEN, False, _IDENTITY)]
            prompts = {"query": "query: ", "document": "text: "}
            _modules(folder, "mean_tokens", length=128, dense=dense, prompts=prompts)
        case "bert_reranker":
            _model(folder, vocabularies.bert(), 96, networks.bert, classifier=True)
        case "xlm_roberta_reranker":
            _model(folder, vocabularies.xlm_roberta(), 96, networks.xlm_roberta, classifier=True)
        case "modernbert_reranker":
            _model(folder, vocabularies.modernbert(), 96, networks.modernbert, classifier=True)
        case "qwen3_reranker":
            _model(
                folder,
                vocabularies.qwen3(closed=False),
                4096,
                networks.qwen3,
                prefix="model.",
                positions=1024,
            )
        case _:
            raise ValueError(f"no toy is called {kind!r}")
    return folder


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def _save(folder, config, weights):
    _write(folder / "config.json", config)
    save_file(dict(weights), folder / "model.safetensors", metadata={"format": "pt"})


def _model(folder, vocabulary, model_max_length, network, **options):
    tokenizer, settings = vocabulary
    config, weights = network(tokenizer, **options)
    precision = "dtype" if options.get("v5") else "torch_dtype"
    _save(folder, {**config, "vocab_size": tokenizer.get_vocab_size(), precision: "float32"}, weights)
    tokenizer.save(str(folder / "tokenizer.json"))
    _write(folder / "tokenizer_config.json", {**settings, "model_max_length": model_max_length})


def _modules(folder, pooling, *, length=None, lower=False, dense=(), normalize=True, prompts=None):
    """The files of sentence-transformers. Normalize has no folder, since the Hub keeps no empty ones."""
    modes = {f"pooling_mode_{mode}": mode == pooling for mode in _POOLINGS}
    _write(
        folder / "1_Pooling/config.json",
        {"word_embedding_dimension": HIDDEN, **modes, "include_prompt": True},
    )
    names = ["Transformer", "Pooling"]
    for inputs, outputs, bias, activation in dense:
        weights = Weights()
        weights.linear("linear", outputs, inputs, bias=bias)
        config = {
            "in_features": inputs,
            "out_features": outputs,
            "bias": bias,
            "activation_function": activation,
        }
        _save(folder / f"{len(names)}_Dense", config, weights)
        names.append("Dense")
    if normalize:
        names.append("Normalize")
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{name}" if n else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for n, name in enumerate(names)
    ]
    _write(folder / "modules.json", modules)
    settings = {"prompts": prompts or {}, "default_prompt_name": None, "similarity_fn_name": "cosine"}
    _write(folder / "config_sentence_transformers.json", settings)
    if length:
        _write(folder / "sentence_bert_config.json", {"max_seq_length": length, "do_lower_case": lower})
