"""One model over several Macs. A single Mac imports none of this.

Rank 0 runs the usual engine on a `ClusterDevice`, which sends each call to the other ranks as an order, and
every rank, 0 included, carries it out with the same code (`Rank.handle`). Only rank 0's samples count:
the others wait for its tokens, so that chips which round differently cannot drift apart.

MLX's collectives carry no tag, so ranks that differ in the least would give wrong logits with no error.
Therefore no rank reads a clock or its own memory to decide anything, and each order states what rank 0 holds.
"""
