"""The upscaler's input stage, with gradients to its weights, bias, history and state."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightkiln import previews
from lightkiln.torch import upscaler_operators as operators
from lightkiln.torch.rays import Device, constants
from lightkiln.upscaler.frame import CHANNELS, SLOTS, Pair, Scalars, checked_settings
from lightkiln.upscaler.preview import embedding_thumbnails

_LEARNED = ("weights", "bias", "history", "state")
_OPTIONAL = ("history", "state", "previous_motion", "noise")
_LIVE_SLOTS = 80  # of a token's 128; the rest are always zero


class Embedding(NamedTuple):
    tokens: Tensor  # e4m3 codes' values: [rows, columns, 64], or planar [2, rows, columns, 32]
    candidates: Tensor  # float16 [3, H, W, 2], without a gradient

    def __repr__(self) -> str:
        return previews.summary(self, self._asdict())

    def _repr_html_(self) -> str:
        return previews.card(self, embedding_thumbnails(self.tokens, self.candidates))


def embed(
    *,
    color: Tensor,
    depth: Tensor,
    motion: Tensor,
    weights: Tensor,
    bias: Tensor,
    output_size: tuple[int, int],
    history: Tensor | None = None,
    state: Tensor | None = None,
    previous_motion: Tensor | None = None,
    noise: Tensor | None = None,
    motion_scale: Pair | float | None = None,
    motion_offset: Pair = (0.0, 0.0),
    reversed_depth: bool = False,
    exposure: float | Tensor = 1.0,
    previous_exposure: float | Tensor | None = None,
    jitter: Pair | Tensor = (0.0, 0.0),
    previous_jitter: Pair | Tensor = (0.0, 0.0),
    reset: bool | Tensor = False,
    change_scale: float = 9.0,
    change_gain: float = 0.25,
    frame: int | Tensor = 0,
    exact: bool = False,
    ldr: bool = False,
    planar: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Embedding:
    """`lightkiln.upscaler.embed`, giving its tokens' exact values as float32 or float16.

    `weights` and `bias` may have any float dtype, and are rounded to e4m3 and float16; `weights`
    may also be codes. Gradients reach them, `history` and `state` straight through every rounding,
    but not through the tokens' clamp. Any other argument that requires a gradient is refused.
    """
    tensors = {
        "color": color,
        "depth": depth,
        "motion": motion,
        "weights": weights,
        "bias": bias,
        "history": history,
        "state": state,
        "previous_motion": previous_motion,
        "noise": noise,
    }
    for name, tensor in tensors.items():
        if tensor is not None or name not in _OPTIONAL:
            _check_tensor(tensor, name, color)
    if not (weights.is_floating_point() or weights.dtype == torch.uint8):
        raise ValueError(f"embed: weights must be floats or uint8 codes, got {weights.dtype}")
    if weights.dtype in operators.CODES:
        _refuse_gradient(weights, "weights given as codes")
    if not bias.is_floating_point():
        raise ValueError(f"embed: bias must be floats, got {bias.dtype}")
    if dtype not in (torch.float32, torch.float16):
        raise ValueError(f"embed: dtype must be torch.float32 or torch.float16, got {dtype!r}")

    settings = checked_settings(
        (1, 1),  # only the default motion_scale needs the size, and the operator finds that itself
        output_size,
        _setting(motion_scale, "motion_scale"),
        _setting(motion_offset, "motion_offset"),
        _setting(change_scale, "change_scale"),
        _setting(change_gain, "change_gain"),
        reversed_depth,
        ldr,
    )
    previous_exposure = exposure if previous_exposure is None else previous_exposure
    scalars = (jitter, previous_jitter, exposure, previous_exposure, reset, frame)
    tokens, candidates = operators.embed(
        weights,
        bias,
        _widened(history),
        _widened(state),
        previous_motion,
        None if noise is None else noise.contiguous(),
        [color, depth, motion]
        + [_scalar(*pair, color) for pair in zip(scalars, Scalars._fields, strict=True)],
        settings.output_size,
        None if motion_scale is None else settings.motion_scale,
        [*settings.motion_offset, settings.change_scale, settings.change_gain],
        [settings.reversed_depth, settings.ldr, bool(exact)],
        bool(planar),
        dtype,
    )
    return Embedding(tokens, candidates)


def _widened(plane: Tensor | None) -> Tensor | None:
    """Under autocast, a network gives bfloat16, which the kernels do not read."""
    return plane.float() if plane is not None and plane.dtype == torch.bfloat16 else plane


def _refuse_gradient(value: Any, name: str) -> None:
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"embed: {name} cannot receive a gradient; detach it")


def _setting(value: Any, name: str) -> Any:
    """The compiler turns numbers that vary into symbols, which cannot be checked."""
    if isinstance(value, (tuple, list)):
        return tuple(_setting(part, name) for part in value)
    if isinstance(value, (int, float)) and torch.compiler.is_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    _refuse_gradient(value, name)
    return value


def _check_tensor(tensor: Any, name: str, color: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"embed: {name} must be a torch.Tensor, got {type(tensor)}")
    if tensor.device != color.device and not (name in Scalars._fields and tensor.is_cpu):
        raise ValueError(f"embed: {name} must be on {color.device}, got {tensor.device}")
    if name not in _LEARNED:
        _refuse_gradient(tensor, name)


def _scalar(value: Any, name: str, color: Tensor) -> Tensor:
    """A tensor of the same kind of number. The operator checks its value."""
    if isinstance(value, Tensor):
        _check_tensor(value, name, color)
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        return torch.from_numpy(np.array(value))
    if isinstance(value, int):
        kind = torch.bool if isinstance(value, bool) else torch.int64
        return torch.full((), value, dtype=kind, device="cpu")
    parts = value if isinstance(value, (tuple, list)) else [value]
    if not all(isinstance(part, (Real, np.ndarray)) for part in parts):
        raise TypeError(f"embed: {name} must be plain numbers or one torch.Tensor, got {value!r}")
    return constants(parts, torch.device("cpu"))


class InputStage(nn.Module):
    """Float32 master copies of the weights and the bias, and what stays the same over a sequence.

    Calling it is `embed` with those and `settings`, which the call's keywords override.
    """

    def __init__(
        self,
        output_size: tuple[int, int],
        *,
        motion_scale: Pair | float | None = None,
        motion_offset: Pair = (0.0, 0.0),
        reversed_depth: bool = False,
        change_scale: float = 9.0,
        change_gain: float = 0.25,
        exact: bool = False,
        ldr: bool = False,
        planar: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.settings: dict[str, Any] = {
            "output_size": output_size,
            "motion_scale": motion_scale,
            "motion_offset": motion_offset,
            "reversed_depth": reversed_depth,
            "change_scale": change_scale,
            "change_gain": change_gain,
            "exact": exact,
            "ldr": ldr,
            "planar": planar,
        }
        # Tokens start as large as features, far from the clamp, and most weights are normal e4m3.
        weights = torch.randn(4 * SLOTS, CHANNELS, dtype=torch.float32, device=device)
        self.weights = nn.Parameter(weights * _LIVE_SLOTS**-0.5)
        self.bias = nn.Parameter(weights.new_zeros(CHANNELS))

    def forward(self, **keywords: Any) -> Embedding:
        return embed(weights=self.weights, bias=self.bias, **{**self.settings, **keywords})

    def quantized(self) -> tuple[Tensor, Tensor]:
        """Copies for `lightkiln.upscaler.embed`: e4m3 weights as uint8, and a float16 bias."""
        weights, bias = operators.quantized(self.weights, self.bias)
        return weights, bias.clone()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())
