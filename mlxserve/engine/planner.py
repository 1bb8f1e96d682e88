"""The next step for one model's admitted sequences. These functions only read; the scheduler applies."""

from mlxserve.engine.batching import share_a_pass, shorten_drafts
from mlxserve.engine.prefill import MIN_GAIN, PrefillPolicy
from mlxserve.engine.sequence import MAX_TAIL, Sequence, Status
from mlxserve.engine.step import Abilities, Chunk, Draw, Restore, Step, Store


def verify_drafts(sequences: list[Sequence]) -> Step | None:
    """Nothing may come between a draft's pass and its check, since only the last pass can be taken back."""
    drafter = next((sequence for sequence in sequences if sequence.num_drafted), None)
    if not drafter:
        return None
    in_that_pass = [sequence for sequence in sequences if sequence.last_pass == drafter.last_pass]
    drawing = [s for s in in_that_pass if s.num_drafted or (s.can_decode and not s.num_pending)]
    return Step(draws=list(map(_draw, drawing)))


def retire(sequences: list[Sequence], *, has_cache: bool) -> Step | None:
    """Store all that a finished sequence computed, even if its client left: it may well try again."""
    finished = [sequence for sequence in sequences if sequence.status is Status.FINISHED]
    if not finished:
        return None
    step = Step(frees=[sequence.id for sequence in finished])
    for sequence in finished:
        if not has_cache or not sequence.num_computed:
            continue
        has_reply = sequence.output.num_tokens > 0
        if has_reply and not sequence.reply_may_return:
            step.stores.append(Store(sequence.id, min(sequence.num_computed, len(sequence.request.prompt))))
        elif has_reply and 1 < sequence.num_pending <= MAX_TAIL:  # so that its next turn is an exact hit
            rest = tuple(sequence.tokens[sequence.num_computed :])
            return Step(chunks=[Chunk(sequence.id, rest)], is_prefill=True)
        else:
            step.stores.append(Store(sequence.id, sequence.num_computed, snapshot=True))
    return step


def start(sequences: list[Sequence]) -> Step | None:
    """A sequence with a leader waits for the tokens that they share, and then has the leader store them."""
    stores: dict[str, int] = {}
    restores = []
    for sequence in sequences:
        if sequence.status is not Status.STARTING:
            continue
        if (leader := sequence.leader) and leader.num_shared >= leader.sequence.num_stored + MIN_GAIN:
            ahead = leader.sequence
            is_behind = ahead.needs_prefill and ahead.num_computed < leader.num_shared
            if is_behind or ahead.status is Status.STARTING:
                continue
            stores[ahead.id] = max(stores.get(ahead.id, 0), min(ahead.num_computed, leader.num_shared))
        restores.append(Restore(sequence.request, tuple(sequence.tokens)))
    if not restores:
        return None
    return Step(stores=[Store(*store) for store in stores.items()], restores=restores)


def compute(sequences: list[Sequence], abilities: Abilities, policy: PrefillPolicy) -> Step | None:
    """Prompts and streams take turns."""
    prefilling = any(sequence.needs_prefill for sequence in sequences)
    decoding = [sequence for sequence in sequences if sequence.can_decode]
    first_token_is_ready = any(not (sequence.stats.draws or sequence.num_pending) for sequence in decoding)
    if decoding and (not prefilling or policy.yields_to_streams or first_token_is_ready):
        return _decode(decoding, abilities)
    if not prefilling:
        return None
    widths = policy.choose(sequences, abilities)
    return Step(
        chunks=[_prefill_chunk(sequence, width) for sequence, width in widths.items()], is_prefill=True
    )


def _prefill_chunk(sequence: Sequence, width: int) -> Chunk:
    end = sequence.num_computed + width
    tokens = tuple(sequence.tokens[sequence.num_computed : end])
    return Chunk(sequence.id, tokens, snapshot=end in sequence.snapshot_points)


def _decode(sequences: list[Sequence], abilities: Abilities) -> Step:
    """Draw from the last pass. If all can run ahead, make the next on those tokens before they are read."""
    by_wait = sorted(sequences, key=lambda sequence: sequence.last_pass)
    batch = share_a_pass(((sequence, sequence.num_pending or 1) for sequence in by_wait), abilities)
    drawing = [sequence for sequence in batch if not sequence.num_pending]
    step = Step(draws=list(map(_draw, drawing)))
    if all(_may_run_ahead(sequence, abilities) for sequence in drawing):
        step.chunks = shorten_drafts(list(map(_decode_chunk, batch)), abilities)
    return step


def _may_run_ahead(sequence: Sequence, abilities: Abilities) -> bool:
    """A token that is fed and then not kept must be cheap to take back, and must not read experts."""
    if abilities.rollback == "none" or abilities.streams_experts:
        return False
    is_first_token = not sequence.stats.draws  # someone is waiting for it, so it goes out at once
    return not (is_first_token or sequence.draft or sequence.output.tokens_left <= 1)


def _decode_chunk(sequence: Sequence) -> Chunk:
    tokens, draft = tuple(sequence.tokens[sequence.num_computed :]), sequence.draft
    if not draft:
        return Chunk(sequence.id, tokens)
    allowed = len(sequence.grammar_masks) - 1 if sequence.output.follows_grammar else None
    return Chunk(sequence.id, tokens, draft.tokens[:allowed], draft.depth)


def _draw(sequence: Sequence) -> Draw:
    if sequence.output.follows_grammar:
        return Draw(sequence.id, grammar_masks=sequence.grammar_masks[: 1 + sequence.num_drafted])
    return Draw(sequence.id, sequence.output.mask)
