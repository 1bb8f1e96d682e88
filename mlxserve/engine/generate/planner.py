"""The next step for one model's admitted sequences. These functions change nothing: the scheduler does."""

from mlxserve.engine.generate.batching import cue_width, share_a_pass, shorten_drafts
from mlxserve.engine.generate.prefill import MIN_GAIN, PrefillPolicy
from mlxserve.engine.generate.sequence import MAX_TAIL, Sequence, Status
from mlxserve.engine.generate.step import Abilities, Chunk, Draw, Encode, Restore, Step, Store
from mlxserve.engine.sizes import Workspace


def verify_drafts(sequences: list[Sequence]) -> Step | None:
    """Nothing may come between a draft's pass and its check, since only the last pass can be taken back.

    So a draft whose grammar has not yet answered is dropped, and holds up nobody.
    """
    drafted = next((sequence for sequence in sequences if sequence.num_drafted), None)
    if not drafted:
        return None
    in_that_pass = [s for s in sequences if s.last_pass == drafted.last_pass]
    drawing = [s for s in in_that_pass if s.num_drafted or (s.can_decode and not s.num_pending)]
    return Step(draws=list(map(_draw, drawing)))


def retire(sequences: list[Sequence], workspace: Workspace, *, has_cache: bool) -> Step | None:
    """Store and free the finished sequences. One whose client left is stored too, as it may retry."""
    finished = [sequence for sequence in sequences if sequence.status is Status.FINISHED]
    if not finished:
        return None
    step = Step(frees=[sequence.id for sequence in finished])
    for sequence in finished:
        if not has_cache or not sequence.num_computed:
            continue
        has_reply = sequence.output.num_tokens > 0
        ends_in_a_tail = 1 < sequence.num_pending <= MAX_TAIL and len(sequence.tokens) <= sequence.reserved
        if (cursor := sequence.request.cursor) is not None and sequence.num_computed > cursor:
            step.stores.append(Store(sequence.id, cursor))
        elif has_reply and not sequence.reply_may_return:
            step.stores.append(Store(sequence.id, min(sequence.num_computed, len(sequence.request.prompt))))
        # The reply ended in forced tokens. Compute them first, so that the next turn finds them cached.
        elif has_reply and ends_in_a_tail and not sequence.next_picture:
            return _prefill({sequence: workspace.fit(sequence.num_pending, sequence.num_computed)})
        else:
            step.stores.append(Store(sequence.id, sequence.num_computed, snapshot=True))
    return step


def park(sequences: list[Sequence], *, has_cache: bool) -> Step | None:
    """Store and free a parking sequence. Logits cannot be stored, so they are drawn from first."""
    for sequence in sequences:
        if sequence.status is not Status.PARKING or sequence.is_in_trial:
            continue
        if sequence.num_pending:
            store = Store(sequence.id, sequence.num_computed, snapshot=True)
            return Step(stores=[store] if has_cache and store.length else [], frees=[sequence.id])
        if not sequence.awaits_grammar:
            return Step(draws=[_draw(sequence)])
    return None


def start(sequences: list[Sequence]) -> Step | None:
    """Restore the admitted sequences from the prompt cache.

    A sequence with a leader waits until the leader has computed the tokens that they share. The same step
    then stores those tokens and restores from them.
    """
    stores: dict[str, int] = {}
    restores = []
    for sequence in sequences:
        if sequence.status is not Status.STARTING:
            continue
        if (leader := sequence.leader) and leader.num_shared >= leader.sequence.num_stored + MIN_GAIN:
            ahead = leader.sequence
            is_behind = ahead.needs_prefill and ahead.num_computed < leader.num_shared
            if is_behind or ahead.is_in_trial or ahead.status is not Status.RUNNING:
                continue
            stores[ahead.id] = max(stores.get(ahead.id, 0), min(ahead.num_computed, leader.num_shared))
        restores.append(Restore(sequence.request, tuple(sequence.tokens), sequence.reserved))
    if not restores:
        return None
    return Step(stores=[Store(*store) for store in stores.items()], restores=restores)


def compute(
    sequences: list[Sequence], abilities: Abilities, policy: PrefillPolicy, workspace: Workspace
) -> Step | None:
    """A prefill, encode or decode step. Prompts take turns with the replies that are being decoded."""
    # A leader is left out while the prompt cache reads its buffers for a follower.
    being_read = [s.leader.sequence for s in sequences if s.leader and s.status is Status.RESTORING]
    sequences = [sequence for sequence in sequences if not (sequence.needs_room or sequence in being_read)]
    prefilling = any(sequence.needs_prefill for sequence in sequences)
    decoding = [sequence for sequence in sequences if sequence.can_decode]
    first_token_is_ready = any(not (sequence.stats.draws or sequence.num_pending) for sequence in decoding)
    if decoding and (not prefilling or policy.yields_to_streams or first_token_is_ready):
        return _decode(decoding, abilities, workspace)
    if not prefilling:
        return None
    widths = policy.choose(sequences, abilities, workspace)
    first = next(iter(widths))
    if (picture := first.current_picture) and picture is not first.encoded:
        return Step(encode=Encode(first.id, picture))
    return _prefill(widths)


def _prefill(widths: dict[Sequence, int]) -> Step:
    step = Step(is_prefill=True)
    for sequence, width in widths.items():
        end = sequence.num_computed + width
        tokens = tuple(sequence.tokens[sequence.num_computed : end])
        snapshot = end in sequence.snapshot_points
        step.chunks.append(Chunk(sequence.id, tokens, snapshot=snapshot, reserved=sequence.reserved))
    return step


def _decode(sequences: list[Sequence], abilities: Abilities, workspace: Workspace) -> Step:
    """Draw from the last pass. If all rows can run ahead, feed the drawn tokens before they are read."""
    by_wait = sorted(sequences, key=lambda sequence: sequence.last_pass)
    batch = share_a_pass(((s, 1 if s.is_in_trial else s.num_pending or 1) for s in by_wait), abilities)
    drawing = [sequence for sequence in batch if not sequence.num_pending]
    step = Step(draws=list(map(_draw, drawing)))
    if not all(_may_run_ahead(sequence, abilities) for sequence in drawing):
        return step
    chunks = [_decode_chunk(sequence, cue_width(len(batch), abilities)) for sequence in batch]
    longest = max(sequence.num_computed for sequence in batch)
    max_width = workspace.fit(max(chunk.width for chunk in chunks), longest, rows=len(batch), samples=True)
    if too_wide := next((sequence for sequence, width in batch.items() if width > max_width), None):
        return _prefill({too_wide: workspace.fit(too_wide.num_pending - 1, too_wide.num_computed)})
    step.chunks = shorten_drafts(chunks, abilities, max_width)
    return step


def _may_run_ahead(sequence: Sequence, abilities: Abilities) -> bool:
    """Running ahead may feed a token that is not kept, which must be cheap to undo and read no experts."""
    if abilities.rollback == "none" or abilities.streams_experts or not abilities.runs_ahead:
        return False
    is_first_token = not sequence.stats.draws  # someone is waiting for it, so it goes out at once
    return not (is_first_token or sequence.draft or sequence.output.tokens_left <= 1)


def _decode_chunk(sequence: Sequence, most_of_a_cue: int) -> Chunk:
    tokens, draft = tuple(sequence.tokens[sequence.num_computed :]), sequence.draft
    if sequence.is_in_trial:
        marks = sequence.mark == sequence.num_computed
        return Chunk(sequence.id, tokens[:most_of_a_cue], reserved=sequence.reserved, marks=marks)
    if not draft:
        return Chunk(sequence.id, tokens, reserved=sequence.reserved)
    has_grammar = sequence.output.follows_grammar
    allowed = draft.tokens[: len(sequence.grammar_masks) - 1] if has_grammar else draft.tokens
    shows_draft = has_grammar and draft.depth > 0
    return Chunk(sequence.id, tokens, allowed, draft.depth, shows_draft, reserved=sequence.reserved)


def _draw(sequence: Sequence) -> Draw:
    if sequence.is_in_trial:
        return Draw(sequence.id, is_trial=True)
    if sequence.output.follows_grammar:
        return Draw(sequence.id, grammar_masks=sequence.grammar_masks[: 1 + sequence.num_drafted])
    return Draw(sequence.id, sequence.output.mask)
