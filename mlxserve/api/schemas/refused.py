"""Fields with which other servers change a result, and which mlxserve cannot follow.

If one were ignored, the client would get a reply that it did not ask for, and could not tell.
"""

from collections.abc import Container, Mapping
from typing import Any

from mlxserve.api.schemas.body import unsupported
from mlxserve.core.limits import PENALTY_WINDOW, REPETITION_WINDOW

_OFF: tuple[Any, ...] = (False, "", [], {})  # False equals 0 too

# Each field has the values that ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    # OpenAI's, on the routes that lack them
    **dict.fromkeys(["echo", "functions", "logprobs", "stop", "suffix", "top_logprobs"], _OFF),
    **dict.fromkeys(["best_of", "n"], (1,)),
    # vLLM's
    **dict.fromkeys([
        "allowed_token_ids", "bad_words", "chat_template", "documents", "guided_grammar",
        "guided_whitespace_pattern", "ignore_eos", "include_stop_str_in_output", "logits_processors",
        "logprob_token_ids", "media_io_kwargs", "min_tokens", "mm_processor_kwargs", "prompt_embeds",
        "repetition_detection", "return_token_ids", "return_tokens_as_token_ids", "stop_token_ids",
        "structural_tag", "truncate_prompt_tokens", "use_beam_search", "watermarking",
    ], _OFF),
    **dict.fromkeys(["include_reasoning", "skip_special_tokens"], (True,)),
    "prompt_logprobs": (),
    # llama.cpp's and Ollama's
    **dict.fromkeys([
        "dry_multiplier", "dynatemp_range", "grammar", "lora", "mirostat", "n_indent", "n_probs",
        "post_sampling_probs", "samplers", "top_a", "xtc_probability",
    ], _OFF),
    **dict.fromkeys(["min_keep", "n_cmpl", "tfs_z", "typical_p"], (0, 1)),
    **dict.fromkeys(["t_max_predict_ms", "top_n_sigma"], (0, -1)),
    **dict.fromkeys(["adaptive_target", "n_predict"], (-1,)),
    "parse_tool_calls": (True,),
    "repeat_last_n": (REPETITION_WINDOW,),
    # mlx-lm's
    **dict.fromkeys(["adapter_path", "adapters", "role_mapping"], _OFF),
    "repetition_context_size": (REPETITION_WINDOW,),
    **dict.fromkeys(["frequency_context_size", "presence_context_size"], (PENALTY_WINDOW,)),
}  # fmt: skip

_ADVICE = {
    "functions": "Send them as tools.",
    "n_predict": "Use max_tokens.",
    **dict.fromkeys(["best_of", "n", "n_cmpl"], "Send one request for each reply."),
    **dict.fromkeys(["logprobs", "n_probs", "top_logprobs"], "Use logprobs on /v1/chat/completions."),
    **dict.fromkeys(["grammar", "guided_grammar"], "Use a schema, guided_choice or guided_regex."),
    **dict.fromkeys(
        ["adapter_path", "adapters", "lora"],
        "Put the adapter's folder under --models-dir, and give its name as the model.",
    ),
}

# A penalty's window changes nothing while that penalty is off.
_PENALTY_OF_WINDOW = {
    "repeat_last_n": {
        "repeat_penalty": 1,
        "repetition_penalty": 1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
    },
    "repetition_context_size": {"repetition_penalty": 1},
    "frequency_context_size": {"frequency_penalty": 0},
    "presence_context_size": {"presence_penalty": 0},
}


def refuse_unsupported(fields: Mapping[str, Any], *, supported: Container[str]) -> None:
    for name, neutral in _NEUTRAL_VALUES.items():
        if name == "n_predict":  # some apps send the limit under both names
            neutral = (fields.get("max_tokens"), *neutral)
        penalties = _PENALTY_OF_WINDOW.get(name, {})
        if penalties and all(fields.get(penalty) in (None, 0, off) for penalty, off in penalties.items()):
            continue
        if name not in supported and fields.get(name) not in (None, *neutral):
            usual = f", or set it to {neutral[-1]}" if neutral and neutral is not _OFF else ""
            raise unsupported(name, _ADVICE.get(name, f"Leave it out{usual}."))
