"""Which of the tokens that a step drew are kept. They are taken one by one, as in plain decoding.

Each was drawn on two assumptions: that the draft before it was right, and that the mask had not changed.
"""

from dataclasses import dataclass, field

from mlxserve.engine.generate.step import Draw, Drawn
from mlxserve.output.processor import OutputProcessor


@dataclass
class Accepted:
    num_fed: int
    """Positions that the model was fed before they were known: a draft, or one token fed ahead."""
    num_kept: int = 0
    """How many of the `num_fed` positions stay in the model's state."""
    tokens: list[int] = field(default_factory=list)
    """What joins the sequence, forced tokens included."""
    for_grammar: list[int] = field(default_factory=list)
    """The tokens that the request's grammar has yet to be told of."""


def accept(output: OutputProcessor, draw: Draw, drawn: Drawn, *, fed_ahead: bool) -> Accepted:
    fed = drawn.tokens if fed_ahead else drawn.draft
    accepted = Accepted(len(fed))
    if output.finish_reason:  # the request was cancelled with a draft in flight
        return accepted
    for position, token in enumerate(drawn.tokens):
        joins = output.accept(token, drawn.logprobs[position] if drawn.logprobs else ())
        if joins:
            accepted.tokens.append(token)
        if joins and draw.grammar_masks:
            accepted.for_grammar.append(token)
        forced = output.take_forced()
        accepted.tokens += forced

        if not (joins and position < len(fed) and fed[position] == token):
            break
        if fed_ahead or forced or output.finish_reason:
            accepted.num_kept += 1
            break
        if (output.mask, output.follows_grammar) != (draw.mask, bool(draw.grammar_masks)):
            break  # this token is fed again, so that the next is drawn under the new mask
        if position + 1 < len(drawn.tokens):  # otherwise the grammar had no mask for the next one yet
            accepted.num_kept += 1
    return accepted
