"""The options of sampling, as the extension takes them."""

import math
from typing import Literal, TypeAlias, get_args

from lightkiln import arguments

Filter: TypeAlias = Literal["nearest", "stochastic", "bilinear", "trilinear"]
Address: TypeAlias = Literal["wrap", "clamp"]
FILTERS: tuple[Filter, ...] = get_args(Filter)


def sampler(lod: float, filter: str, address: str, seed: int) -> tuple[float, int, bool, int]:
    if filter not in FILTERS:
        raise ValueError(f"sample: filter must be one of {', '.join(FILTERS)}, got {filter!r}")
    if address not in get_args(Address):
        raise ValueError(f"sample: address must be 'wrap' or 'clamp', got {address!r}")
    return (
        arguments.number(lod if lod == lod else 0, "sample: lod", -math.inf, math.inf),
        FILTERS.index(filter),
        address == "wrap",
        arguments.integer(seed, "sample: seed", 0, 2**63 - 1),
    )
