"""The channels that targets and drafters agree on, and the parts that they are wired from."""

import itertools

import numpy as np

from support import toys

CUE = "@"
MISS_EVERY = 11

Script = str | list[list[bytes]]
Weights = dict[str, np.ndarray]

# The residual stream: the code of the next token, that of the token itself, and eight flags.
WIDTH, CODE, VOCAB, LAYERS = 256, 96, 512, 4
NEXT, SELF = slice(0, CODE), slice(CODE, 2 * CODE)
FLAGS = slice(2 * CODE, WIDTH)
# ONE and RAW are on in every embedding, and the final norm turns RAW off. Layer n turns on STAMPS[n].
ONE, RAW, CUED, BAR, *STAMPS = (slice(at, at + 8) for at in range(2 * CODE, WIDTH, 8))
MASK = VOCAB - 1
OFF = 2**-7
CODES = np.random.default_rng(0).choice([-1.0, 1.0], (VOCAB, CODE))

TEXT = {
    **toys._BASE,
    "hidden_size": WIDTH,
    "intermediate_size": VOCAB,
    "num_hidden_layers": LAYERS,
    "num_key_value_heads": 1,
    "vocab_size": VOCAB,
}


class Plot:
    """What follows what in a script, and the tokens that a drafter is to get wrong."""

    def __init__(self, script: Script) -> None:
        self.ids = ids = toys._tokenizer({}, [])[1]
        chains = toys.SCRIPTS[script] if isinstance(script, str) else script
        self.choices: dict[int, list[int]] = {}
        for token, following in (pair for chain in chains for pair in itertools.pairwise(chain)):
            self.choices.setdefault(ids[token], []).append(ids[following])
        self.next = np.array([self.choices.get(token, [ids[b"<think>"]])[0] for token in range(VOCAB)])
        self._missed = [ids[token] for token in chains[0][MISS_EVERY::MISS_EVERY]]

    def guess(self, ahead: int) -> np.ndarray:
        """For every token, what a drafter says stands `ahead` places after it."""
        tokens = np.arange(VOCAB)
        for _ in range(ahead):
            tokens = self.next[tokens]
        return np.where(np.isin(tokens, self._missed), ord("?"), tokens)


def routed(rows: int, columns: int, *routes: tuple[slice, slice, float]) -> np.ndarray:
    """Each route (to, from, gain) copies one run of channels to another."""
    matrix = np.zeros((rows, columns))
    for to, source, gain in routes:
        matrix[to, source] += gain * np.eye(to.stop - to.start)
    return matrix


def moved(channels: slice, by: int) -> slice:
    return slice(channels.start + by, channels.stop + by)


def norm_gains(gain: float, *off: slice, size: int = WIDTH) -> np.ndarray:
    gains = np.full(size, gain, float)
    for channels in off:
        gains[channels] = OFF
    return gains


def under(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: weight for name, weight in weights.items()}


def lookup(reads: list[slice], threshold: float, power: slice, writes: np.ndarray) -> Weights:
    """An MLP with a neuron for each token, which fires if all of `reads` hold its code. BAR holds it back."""
    gate, up = np.zeros((2, VOCAB, WIDTH))
    for channels in reads:
        gate[:, channels] = 100 * CODES / CODE
    gate[:, BAR] = -100 * threshold / 8
    up[:, power] = 1 / 8
    return {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": writes.T}


def cue_finder(head: int, query_rows: int, asks: slice, found: slice, gain: float) -> Weights:
    """Attention that turns on `found` if CUED is on anywhere in its cache, in channels that RoPE spares."""
    far, rest = slice(head // 2 - 8, head // 2), slice(head - 8, head)
    return {
        "q_proj.weight": routed(query_rows, WIDTH, (far, asks, 1)),
        "k_proj.weight": routed(head, WIDTH, (far, CUED, 8), (rest, asks, 1)),
        "v_proj.weight": routed(head, WIDTH, (far, CUED, 1)),
        "o_proj.weight": routed(WIDTH, 2 * head, (found, far, gain)),
        "q_norm.weight": norm_gains(1.75, size=head),
        "k_norm.weight": norm_gains(1.75, size=head),
    }


def embeddings(plot: Plot) -> np.ndarray:
    """A target's embeddings: each holds the code of its token, and of those that may follow it."""
    embedding = np.zeros((VOCAB, WIDTH))
    embedding[:, NEXT] = CODES[plot.next] + 0.2 * np.random.default_rng(1).normal(size=CODES.shape)
    for token, choices in plot.choices.items():
        embedding[token, NEXT] += sum(CODES[c] * 0.65**rank for rank, c in enumerate(choices) if rank)
    embedding[:, SELF] = CODES
    embedding[MASK] = 0
    embedding[:, ONE] = embedding[:, RAW] = embedding[ord(CUE), CUED] = 1

    return embedding
