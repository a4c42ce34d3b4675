"""Checks of PyTorch gradients: against a reference's, or against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightkiln.tensors import Tensor
from lightkiln.testing.expected import ExpectedRendering, require_close

# In units of an input's RMS. Long steps meet kinks and short ones float32's noise, so the best one
# counts: a wrong gradient is wrong at all of them.
_STEPS = (1e-2, 2e-3, 4e-4, 1e-4, 2e-5)
_DIRECTIONS = 4


def assert_gradients_close(
    found: Any, expected: ExpectedRendering, *, slack: float = 1, seed: int = 0, **inputs: Tensor
) -> None:
    """Raise AssertionError unless a random loss on the judged colour, depth and alpha of `found`
    gives the reference's gradients for `inputs`: tensors, named as the reference names them."""
    __tracebackhide__ = True
    import torch

    if not inputs:
        raise TypeError("assert_gradients_close: name the inputs to check, as in radii=radii")
    random, weights, loss = np.random.default_rng(seed), [], 0
    for name, each in expected.outputs.items():
        output = getattr(found, name)
        each.error(output)  # which refuses another shape, or nothing to judge
        # Depth has the scene's units, and must not drown the others.
        drawn = random.normal(size=each.values.shape) / (abs(each.values).max(initial=0) or 1)
        weights.append(drawn if each.judged is None else (drawn.T * each.judged.T).T)
        loss += (output * torch.tensor(weights[-1]).to(output)).sum()
    exact = expected.backward(*weights)
    if unknown := inputs.keys() - exact.keys():
        raise TypeError(
            f"assert_gradients_close: there is no input {min(unknown)}, only {', '.join(exact)}"
        )
    for name, gradient in zip(inputs, _gradients(loss, list(inputs.values())), strict=True):
        require_close(f"the gradient of {name}", gradient, exact[name], slack)


def gradcheck(
    function: Callable[..., Any], *inputs: Any, tolerance: float = 0.02, seed: int = 0
) -> None:
    """Raise AssertionError unless the gradient of `function(*inputs)`, a tensor or a tuple, matches
    finite differences to that share, for each input that requires one.

    Unlike PyTorch's, it suits float32, and takes at most 40 calls an input whatever its size. The
    inputs are nudged in place and restored, so they may be a module's parameters.
    """
    __tracebackhide__ = True
    import torch

    leaves = {at: each for at, each in enumerate(inputs) if getattr(each, "requires_grad", False)}
    if not leaves:
        raise ValueError("gradcheck: no input requires a gradient")

    def normal(like: Tensor, stream: int) -> Tensor:
        random = np.random.default_rng([seed, stream])
        return torch.tensor(random.normal(size=tuple(like.shape)), device=like.device)

    def loss() -> Tensor:
        result = function(*inputs)
        tensors = [result] if isinstance(result, torch.Tensor) else result
        if not isinstance(tensors, tuple | list):
            raise TypeError(
                f"gradcheck: function must return a tensor or a tuple, got {type(result)}"
            )
        floats = [each for each in tensors if each is not None and each.is_floating_point()]
        return torch.cat([each.double().ravel() for each in floats])

    outputs = loss()
    weights = normal(outputs, 0)
    gradients = _gradients(outputs @ weights, list(leaves.values()))
    for (at, leaf), gradient in zip(leaves.items(), gradients, strict=True):
        # Random directions find what is missing, and the gradient's own finds a wrong length.
        length = gradient.double().norm().clamp(min=1e-300)
        directions = [normal(leaf, 1 + each) for each in range(_DIRECTIONS - 1)]
        directions.append(gradient.double() / length)
        claimed = np.array([float((gradient * each).sum()) for each in directions])
        unit, errors = float(leaf.detach().double().square().mean().sqrt()) or 1.0, []
        for step in _STEPS:
            slopes = [_slope(lambda: loss() @ weights, leaf, d, step * unit) for d in directions]
            size = max(np.linalg.norm(slopes), np.linalg.norm(claimed))
            errors.append(float(np.linalg.norm(slopes - claimed) / (size or 1)))
            if errors[-1] <= tolerance:
                break
        else:
            raise AssertionError(
                f"the gradient of input {at} differs from finite differences by "
                f"{np.min(errors):.3g} of its length at best, and {tolerance:g} is allowed"
            )


def _gradients(loss: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Zeros for an input that the loss is cut off from."""
    import torch

    if not loss.requires_grad:
        raise AssertionError("the result has no gradient; it was detached, or made under no_grad")
    return list(torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True))


def _slope(loss: Callable[[], Tensor], leaf: Tensor, direction: Tensor, step: float) -> float:
    import torch

    with torch.no_grad():
        kept, ends = leaf.clone(), []
        try:
            for sign in (1, -1):
                leaf.copy_(kept + sign * step * direction)
                ends.append(float(loss()))
        finally:
            leaf.copy_(kept)
    return (ends[0] - ends[1]) / (2 * step)
