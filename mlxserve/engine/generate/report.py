"""A finished sequence, as the event that ends its reply."""

from mlxserve.core.events import Finished, Usage
from mlxserve.engine.generate.sequence import Sequence


def finished_event(sequence: Sequence, *, with_drafts: bool) -> Finished:
    output, stats, prompt_length = sequence.output, sequence.stats, len(sequence.request.prompt)
    assert output.finish_reason
    return Finished(
        reason=output.finish_reason,
        stop_sequence=output.assembler.stop_sequence,
        message=output.message,
        usage=Usage(prompt_length, stats.cached_tokens or 0, output.num_tokens, stats.shared_tokens),
        thinking=output.thinking.report,
        timings=_counts(sequence, with_drafts),
        tokens=() if output.assembler.dropped_calls else tuple(sequence.tokens[prompt_length:]),
    )


def _counts(sequence: Sequence, with_drafts: bool) -> dict[str, float]:
    """The counts in `timings`. The event loop adds the times, since it knows when the request arrived."""
    stats, prompt_length = sequence.stats, len(sequence.request.prompt)
    cached = stats.cached_tokens or 0
    prompt_done = prompt_length if sequence.output.num_tokens else min(sequence.num_computed, prompt_length)
    counts: dict[str, float] = {
        "cache_n": cached,
        "prompt_n": max(0, prompt_done - cached),
        "predicted_n": sequence.output.num_tokens,
        "forward_tokens": stats.forward_tokens,
        "forward_passes": stats.forward_passes,
    }
    if sequence.request.thinking.allowance.stops_when_sure:
        counts["trial_tokens"] = stats.trial_tokens
    if with_drafts:
        counts |= {"draft_n": stats.drafted, "draft_n_accepted": stats.accepted}
    if experts := stats.experts:
        counts["expert_hit_rate"] = round(experts["hits"] / max(1, experts["hits"] + experts["misses"]), 3)
        counts["expert_bytes_per_token"] = experts["bytes_read"] // max(1, experts["tokens"])
    return counts
