"""Group vectors that are nearly equal, so that a plan can treat them as one."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from corelot.auction.prefilter import Floats

_STEPS = (1e-12, 0.001, 0.002, 0.005, 0.01, 0.02, 0.04)  # Coarser ones waste what a plan wins.


def near_equals(
    vectors: Floats | Sequence[Floats], tags: Sequence[Hashable], most: int
) -> list[list[int]] | None:
    """Return the positions in each group, by the finest step that leaves at most `most` groups.

    Vectors with different tags stay apart. None means that they are too diverse.
    """
    for step in _STEPS:
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for position, tag in enumerate(tags):
            groups[tag, np.floor(np.log1p(vectors[position]) / step).tobytes()].append(position)
            if len(groups) > most:
                break
        else:
            return list(groups.values())
    return None
