"""Build toy targets with model-native drafters, in the formats that the real ones are published in.

The target follows a script as those of `toys` do, so its reply is the same whatever is drafted. The
drafters are wired by hand. Fed properly, they get every token right but each eleventh, so drafts are
both accepted and rejected. Fed wrongly, they get next to nothing right:

- The MTP head needs the hidden state after the final norm, from the position before its token, joined
  as [embedding, hidden], with norms that were shifted by one exactly once.
- The DFlash drafter needs the outputs of exactly its target layers, in order, at their true positions.
  It reads the token eight places back, so its first few guesses in a reply are wrong.
  Version 2 also needs its convolutions and its selector.
- The Gemma assistant needs [scaled embedding, hidden], with the hidden state as for the MTP head, and
  `post_projection` of its own normed state on the deeper steps. Its cache is the target's last full layer.
- With `cue=True` a drafter is right only while its own cache holds the target's state for CUE. Put CUE
  early in a prompt: acceptance then shows whether a chunked prefill, a prompt-cache hit or a batch kept
  that row's history. A row without CUE has all its drafts rejected.

Give each checkpoint a folder of its own, and a drafter the script of its target.
"""

from support.drafter_toys.dflash import BLOCK, TAPS, build_dflash
from support.drafter_toys.gemma import WINDOW, build_assistant, build_gemma4
from support.drafter_toys.qwen import LAYOUTS, build_mtp, build_qwen3, build_qwen3_5
from support.drafter_toys.wiring import CUE, MISS_EVERY

__all__ = [
    "BLOCK",
    "CUE",
    "LAYOUTS",
    "MISS_EVERY",
    "TAPS",
    "WINDOW",
    "build_assistant",
    "build_dflash",
    "build_gemma4",
    "build_mtp",
    "build_qwen3",
    "build_qwen3_5",
]
