"""mlx-lm's own loop in this process, with no HTTP and no budget, dressed as a stream of chunks."""

from collections.abc import Iterator

import mlx_lm

from mlxserve.cli.bench.works import Stream
from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner import memory
from mlxserve.runner.loading import read_tokenizer
from mlxserve.runner.model import Model


def bare_loop(checkpoint: Checkpoint, settings: Settings) -> Stream | None:
    """None if a second copy of the weights would not fit beside the server's."""
    model = Model(checkpoint, settings.model_copy(update={"stream_experts": False, "kv_bits": None}))
    if model.weight_bytes * 2.5 > memory.machine_capacity():
        return None
    list(model.load())
    tokenizer = read_tokenizer(checkpoint, settings)

    def stream(body: Json) -> Iterator[Json]:
        variables = body.get("chat_template_kwargs", {})
        prompt = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, **variables)
        for step in mlx_lm.stream_generate(model.module, tokenizer, prompt, max_tokens=body["max_tokens"]):
            usage = {"completion_tokens": step.generation_tokens, "prompt_tokens": step.prompt_tokens}
            yield {"choices": [{"delta": {"content": step.text or " "}}], "usage": usage}

    return stream
