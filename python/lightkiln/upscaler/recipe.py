"""How the upscaler is trained."""

from dataclasses import dataclass

from lightkiln.arguments import integer, number

_COUNTS = {  # the least and the most of each
    "steps": (1, 10**9),
    "seed": (0, 2**31),
    "unroll": (2, 64),
    "size": (48, 4096),
    "runs": (1, 256),
    "round_steps": (1, 10**6),
    "clips": (1, 10**4),
    "frames": (2, 1024),
    "samples": (1, 1024),
    "views": (1, 8),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int = 20_000
    seed: int = 0
    unroll: int = 12  # frames in a step, through which gradients flow
    size: int = 640  # the side of a step's frames, in output pixels
    runs: int = 8  # sequences that take turns, each keeping its history from step to step
    round_steps: int = 200  # after which all runs start afresh, and a checkpoint is saved
    rate: float = 3e-3
    flicker: float = 0.35  # the temporal loss's weight

    # The generated sequences.
    clips: int = 24  # at the default size, each takes 0.4 GB on the device
    frames: int = 96
    samples: int = 32  # of the truth, in each pixel
    views: int = 3  # unrelated scenes along each side of a frame

    def __post_init__(self) -> None:
        for name, (least, most) in _COUNTS.items():
            object.__setattr__(self, name, integer(getattr(self, name), name, least, most))
        object.__setattr__(self, "rate", number(self.rate, "rate", 1e-9, 1))
        object.__setattr__(self, "flicker", number(self.flicker, "flicker", 0, 100))

    def rate_at(self, step: int, end: float = 1.0) -> float:
        """A short rise, and then a line that reaches 0 after the share `end` of the steps."""
        rise = min(1, (step + 1) / min(100, self.steps / 10))
        return self.rate * rise * max(0, 1 - step / (end * self.steps))
