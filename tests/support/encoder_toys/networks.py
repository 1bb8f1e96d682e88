"""Each family's config.json and random tensors, under the names that published models use."""

import re
import zlib

import numpy as np

HIDDEN = 64
INNER = 128
_SIZES = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 4}
_ONE_LABEL = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


class Weights(dict):
    """Each tensor is seeded by its name, so that adding one leaves the others as they were."""

    def __init__(self, prefix=""):
        super().__init__()
        self.prefix = prefix

    def draw(self, name, *shape, mean=0.0, spread=1.0):
        # NumPy keeps the stream of RandomState fixed between versions, unlike that of Generator.
        random = np.random.RandomState(zlib.crc32(name.encode()))
        self[self.prefix + name] = random.normal(mean, spread, shape).astype(np.float32)

    def linear(self, name, outputs, inputs=HIDDEN, *, bias=False, gain=1.0):
        self.draw(f"{name}.weight", outputs, inputs, spread=gain / inputs**0.5)
        if bias:
            self.draw(f"{name}.bias", outputs, spread=0.1)

    def norm(self, name, size=HIDDEN, *, bias=False, mean=1.0):
        self.draw(f"{name}.weight", size, mean=mean, spread=0.2)
        if bias:
            self.draw(f"{name}.bias", size, spread=0.1)


def _bert_body(tokenizer, prefix, positions, token_types):
    weights = Weights(prefix)
    weights.draw("embeddings.word_embeddings.weight", tokenizer.get_vocab_size(), HIDDEN)
    weights.draw("embeddings.position_embeddings.weight", positions, HIDDEN, spread=0.7)
    weights.draw("embeddings.token_type_embeddings.weight", token_types, HIDDEN, spread=0.4)
    weights.norm("embeddings.LayerNorm", bias=True)
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("query", "key", "value"):
            weights.linear(f"{layer}.attention.self.{name}", HIDDEN, bias=True, gain=1.3)
        weights.linear(f"{layer}.attention.output.dense", HIDDEN, bias=True)
        weights.norm(f"{layer}.attention.output.LayerNorm", bias=True)
        weights.linear(f"{layer}.intermediate.dense", INNER, bias=True)
        weights.linear(f"{layer}.output.dense", HIDDEN, INNER, bias=True)
        weights.norm(f"{layer}.output.LayerNorm", bias=True)
    config = {
        **_SIZES,
        "num_hidden_layers": 2,
        "hidden_act": "gelu",
        "max_position_embeddings": positions,
        "position_embedding_type": "absolute",
        "type_vocab_size": token_types,
    }
    return config, weights


def bert(tokenizer, *, classifier=False):
    config, weights = _bert_body(tokenizer, "bert." if classifier else "", 128, 2)
    config |= {
        "model_type": "bert",
        "architectures": ["BertModel"],
        "layer_norm_eps": 1e-12,
        "pad_token_id": 0,
    }
    weights.linear("pooler.dense", HIDDEN, bias=True)
    # Older versions of transformers saved this buffer, so the best-known models have it.
    weights[f"{weights.prefix}embeddings.position_ids"] = np.arange(128, dtype=np.int64)[None]
    if classifier:
        config |= {"architectures": ["BertForSequenceClassification"], **_ONE_LABEL}
        weights.prefix = ""
        weights.linear("classifier", 1, bias=True, gain=1.5)
    return config, weights


def xlm_roberta(tokenizer, *, classifier=False):
    config, weights = _bert_body(tokenizer, "roberta." if classifier else "", 130, 1)
    config |= {
        "model_type": "xlm-roberta",
        "architectures": ["XLMRobertaModel"],
        "layer_norm_eps": 1e-5,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }
    if classifier:
        config |= {"architectures": ["XLMRobertaForSequenceClassification"], **_ONE_LABEL}
        weights.prefix = ""
        weights.linear("classifier.dense", HIDDEN, bias=True)
        weights.linear("classifier.out_proj", 1, bias=True, gain=1.5)
    else:
        weights.linear("pooler.dense", HIDDEN, bias=True)
    return config, weights


def mpnet(tokenizer):
    config, berts = _bert_body(tokenizer, "", 130, 1)
    del config["position_embedding_type"], config["type_vocab_size"]
    weights = Weights()
    for name, tensor in berts.items():
        name = re.sub(r"self\.(q|k|v)\w+", r"attn.\1", name).replace(
            "attention.output.dense", "attention.attn.o"
        )
        weights[name.replace("attention.output", "attention")] = tensor
    del weights["embeddings.token_type_embeddings.weight"]
    weights["embeddings.position_ids"] = np.arange(130, dtype=np.int64)[None]
    weights.draw("encoder.relative_attention_bias.weight", 32, 4, spread=2.0)
    weights.linear("pooler.dense", HIDDEN, bias=True)
    config |= {
        "model_type": "mpnet",
        "architectures": ["MPNetForMaskedLM"],
        "layer_norm_eps": 1e-5,
        "relative_attention_num_buckets": 32,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }
    return config, weights


def nomic_v5_keys(**rope):
    """What the makers added to their configs for transformers 5, which reads none of the older keys."""
    return {
        **_SIZES,
        "num_hidden_layers": 2,
        "hidden_act": "silu",
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 64,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, **rope},
    }


def nomic(tokenizer, *, v5=False):
    """Both take texts longer than they were trained on. The older scales its positions then, as v1 does."""
    weights = Weights()
    weights.draw("embeddings.word_embeddings.weight", tokenizer.get_vocab_size(), HIDDEN)
    weights.draw("embeddings.token_type_embeddings.weight", 2, HIDDEN, spread=0.4)
    weights.norm("emb_ln", bias=True)
    for layer in ("encoder.layers.0", "encoder.layers.1"):
        weights.linear(f"{layer}.attn.Wqkv", 3 * HIDDEN, gain=1.3)
        weights.linear(f"{layer}.attn.out_proj", HIDDEN)
        weights.linear(f"{layer}.mlp.fc11", INNER)
        weights.linear(f"{layer}.mlp.fc12", INNER)
        weights.linear(f"{layer}.mlp.fc2", HIDDEN, INNER)
        weights.norm(f"{layer}.norm1", bias=True)
        weights.norm(f"{layer}.norm2", bias=True)
    switches = ("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved")
    config = {
        "model_type": "nomic_bert",
        "architectures": ["NomicBertModel"],
        "auto_map": {"AutoConfig": "absent.NomicBertConfig", "AutoModel": "absent.NomicBertModel"},
        "n_embd": HIDDEN,
        "n_inner": INNER,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": 128,
        "max_trained_positions": 64,
        "activation_function": "swiglu",
        "layer_norm_epsilon": 1e-12,
        "type_vocab_size": 2,
        "rotary_emb_base": 500,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_scale_base": None,
        "rotary_scaling_factor": None if v5 else 2,
        **dict.fromkeys((*switches, "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
    }
    return config | (nomic_v5_keys() if v5 else {}), weights


def _ropes(full, sliding):
    return {
        "full_attention": {"rope_type": "default", "rope_theta": full},
        "sliding_attention": {"rope_type": "default", "rope_theta": sliding},
    }


def modernbert(tokenizer, *, classifier=False, v5=False):
    weights = Weights("model." if classifier else "")
    weights.draw("embeddings.tok_embeddings.weight", tokenizer.get_vocab_size(), HIDDEN)
    weights.norm("embeddings.norm")
    for number in range(4):
        layer = f"layers.{number}"
        if number:
            weights.norm(f"{layer}.attn_norm")
        weights.linear(f"{layer}.attn.Wqkv", 3 * HIDDEN, gain=1.3)
        weights.linear(f"{layer}.attn.Wo", HIDDEN)
        weights.norm(f"{layer}.mlp_norm")
        weights.linear(f"{layer}.mlp.Wi", 2 * INNER)
        weights.linear(f"{layer}.mlp.Wo", HIDDEN, INNER)
    weights.norm("final_norm")
    roles = {"bos": "[CLS]", "cls": "[CLS]", "eos": "[SEP]", "sep": "[SEP]", "pad": "[PAD]"}
    config = {
        "model_type": "modernbert",
        "architectures": ["ModernBertModel"],
        **_SIZES,
        "num_hidden_layers": 4,
        "hidden_activation": "gelu",
        "max_position_embeddings": 128,
        "local_attention": 16,
        "global_attn_every_n_layers": 3,
        "norm_eps": 1e-5,
        "norm_bias": False,
        "attention_bias": False,
        "mlp_bias": False,
        "classifier_activation": "gelu",
        "classifier_bias": False,
        "classifier_pooling": "mean",
        **{f"{role}_token_id": tokenizer.token_to_id(token) for role, token in roles.items()},
    }
    if v5:
        # Far from the defaults, which a loader that misses these keys would fall back on.
        config["rope_parameters"] = _ropes(2000.0, 100.0)
        config["layer_types"] = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]
    else:
        config |= {"global_rope_theta": 160000.0, "local_rope_theta": 10000.0, "layer_norm_eps": 1e-5}
    if classifier:
        config |= {"architectures": ["ModernBertForSequenceClassification"], **_ONE_LABEL}
        weights.prefix = ""
        weights.linear("head.dense", HIDDEN)
        weights.norm("head.norm")
        weights.linear("classifier", 1, bias=True)
    return config, weights


def _decoder_body(tokenizer, prefix, layers, norms, norm_mean):
    # As in the real models, the heads together are wider than the hidden state.
    head = 32
    weights = Weights(prefix)
    weights.draw("embed_tokens.weight", tokenizer.get_vocab_size(), HIDDEN, spread=HIDDEN**-0.5)
    for number in range(layers):
        layer = f"layers.{number}"
        for name, heads in (("q", 4), ("k", 2), ("v", 2)):
            weights.linear(f"{layer}.self_attn.{name}_proj", heads * head)
        weights.linear(f"{layer}.self_attn.o_proj", HIDDEN, 4 * head)
        weights.norm(f"{layer}.self_attn.q_norm", head, mean=norm_mean + 0.3)
        weights.norm(f"{layer}.self_attn.k_norm", head, mean=norm_mean + 0.3)
        weights.linear(f"{layer}.mlp.gate_proj", INNER)
        weights.linear(f"{layer}.mlp.up_proj", INNER)
        weights.linear(f"{layer}.mlp.down_proj", HIDDEN, INNER)
        for name in norms:
            weights.norm(f"{layer}.{name}_layernorm", mean=norm_mean)
    weights.norm("norm", mean=norm_mean)
    config = {
        **_SIZES,
        "num_hidden_layers": layers,
        "num_key_value_heads": 2,
        "head_dim": head,
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
    }
    return config, weights


def qwen3(tokenizer, *, prefix, positions):
    config, weights = _decoder_body(tokenizer, prefix, 2, ("input", "post_attention"), 1.0)
    config |= {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "hidden_act": "silu",
        "max_position_embeddings": positions,
        "rope_theta": 1000000,
        "rope_scaling": None,
        "sliding_window": None,
        "use_sliding_window": False,
        "max_window_layers": 2,
        "tie_word_embeddings": True,
        "bos_token_id": tokenizer.token_to_id("<|endoftext|>"),
        "eos_token_id": tokenizer.token_to_id("<|im_end|>" if prefix else "<|endoftext|>"),
    }
    return config, weights


def gemma(tokenizer, *, v5=False):
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    # Gemma adds 1 to a norm's weight.
    config, weights = _decoder_body(tokenizer, "", 3, norms, 0.0)
    config |= {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3TextModel"],
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 128,
        "query_pre_attn_scalar": 32,
        "use_bidirectional_attention": True,
        "sliding_window": 32,
        "_sliding_window_pattern": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": 2,
    }
    if v5:
        config["rope_parameters"] = _ropes(2000.0, 100.0)
    else:
        config |= {"rope_theta": 1000000.0, "rope_local_base_freq": 10000.0, "rope_scaling": None}
    return config, weights
