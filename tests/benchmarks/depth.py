"""`--speculate auto` from a cold start, against the best fixed depth and against none, on each cost curve."""

import itertools
import statistics

from support.simulated import CURVES, DRAFTERS, Machine, Simulation, fixed_speeds

TOKENS = 4000
CHANCES = (0.3, 0.6, 0.9)
BATCH_SIZES = (1, 4)

for curve in CURVES:
    of_best, of_none = [], []
    for seed, (drafter, chance, rows) in enumerate(itertools.product(DRAFTERS, CHANCES, BATCH_SIZES), 1000):
        machine, chances = Machine(curve, drafter), [chance] * rows
        speed = Simulation(machine, seed).speed(chances, TOKENS)
        fixed = fixed_speeds(machine, chances, TOKENS, seed)
        of_best.append(speed / max(fixed))
        of_none.append(speed / fixed[0])
    print(
        f"{curve:<8} of the best depth: worst {min(of_best):.3f}, median {statistics.median(of_best):.3f}; "
        f"of none: worst {min(of_none):.3f}",
        flush=True,
    )
