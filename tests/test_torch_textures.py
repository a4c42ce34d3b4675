"""The differentiable texture."""

import numpy as np
import pytest

import lightkiln as lk
from lightkiln.bench.results import relative_error
from lightkiln.bench.texture_cases import Case
from lightkiln.reference import textures as reference
from lightkiln.testing.textures import as_reference
from lightkiln.textures.synthetic import brick_wall

CASE = Case((45, 26), 5, (10, 6), "float16", "float32")
NAMES = ("fine", "coarse", "taps", "weights", "biases")


@pytest.fixture
def texture(device):
    return lk.textures.Texture(CASE.model(), device)


@pytest.fixture
def module(texture, torch):
    return lk.torch.NeuralTexture.from_texture(texture, keep_ranges=True)


def arguments(module):
    return (*(getattr(module, name) for name in NAMES), *CASE.size, CASE.channels)


def gradients(module, loss):
    module.zero_grad()
    loss.backward()
    return [getattr(module, name).grad.cpu().numpy().copy() for name in NAMES]


def test_the_module_decodes_as_its_texture(module, texture):
    expected = texture.decode().numpy()
    np.testing.assert_allclose(module().detach().cpu(), expected, atol=1e-6)
    np.testing.assert_array_equal(module.to_texture().decode().numpy(), expected)


@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_gradients_match_the_reference_at_any_scale(module, device, torch, scale):
    weights = np.random.default_rng(0).normal(size=(26, 45, 5)).astype(np.float32) * scale
    weights[reference.kink_distance(as_reference(CASE.model())) < 6e-3] = 0
    output = lk.torch.textures.decode(*arguments(module))
    found = gradients(module, (output * torch.tensor(weights, device=device)).sum())
    expected = reference.backward(as_reference(CASE.model()), weights)
    tolerance = 1e-5 if device == "cpu" else 4e-3  # those of `lightkiln compare`
    found[:2] = [np.concatenate([grid.ravel() for grid in found[:2]])]
    for name, gradient in zip(("latents", *NAMES[2:]), found, strict=True):
        assert relative_error(gradient, getattr(expected, name)) < tolerance, name


def test_a_sum_and_a_zero_gradient_go_through(module, torch):
    output = lk.torch.textures.decode(*arguments(module))
    biases = gradients(module, output.sum())[-1]  # arrives with strides of zero
    np.testing.assert_allclose(biases[128:], [45 * 26] * 5 + [0] * 11, rtol=1e-5)
    assert not any(gradient.any() for gradient in gradients(module, 0 * module().sum()))


def test_the_operators_pass_opcheck(module, device, torch):
    inputs = arguments(module)
    backward = (torch.rand(26, 45, 5, device=device), *(tensor.detach() for tensor in inputs[:5]))
    for operator, given in [("texture_decode", inputs), ("texture_decode_backward", backward)]:
        results = torch.library.opcheck(getattr(torch.ops.lightkiln, operator).default, given)
        assert set(results.values()) == {"SUCCESS"}


def test_the_module_compiles_to_one_graph(module, torch):
    compiled = torch.compile(module, fullgraph=True)
    torch.testing.assert_close(compiled(), module())
    eager = gradients(module, module().square().mean())
    for found, expected in zip(gradients(module, compiled().square().mean()), eager, strict=True):
        assert relative_error(found, expected) < 1e-3


@pytest.mark.parametrize("rounding", ["nearest", "noise"])
def test_a_users_loss_trains_it(device, torch, rounding, tmp_path):
    torch.manual_seed(0)
    target = torch.tensor(brick_wall(32).texels[..., :3] / 255, dtype=torch.float32, device=device)
    module = lk.torch.NeuralTexture((32, 32), 3, rounding=rounding).to(device)
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(150):
        optimizer.zero_grad()
        (module() - target).square().mean().backward()
        optimizer.step()
    module.to_texture("int8").save(tmp_path / "trained.lkt")
    assert lk.textures.load(tmp_path / "trained.lkt", device).compare(target).psnr() > 27


def test_a_compressed_texture_can_learn_values_it_never_had(device, torch):
    texels = brick_wall(16).texels[..., :3] // 4
    texels[..., 2] = 0
    module = lk.torch.NeuralTexture.from_texture(
        lk.textures.compress(texels, steps=50, device=device)
    )
    assert not module()[..., 2].any()
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(150):
        optimizer.zero_grad()
        (module() - 0.6).square().mean().backward()
        optimizer.step()
    assert abs(module.to_texture().decode().numpy() / 255 - 0.6).mean() < 0.02


def test_a_checkpoint_keeps_the_labels(torch, tmp_path):
    texture = lk.textures.compress(brick_wall(16), steps=1, device="cpu")
    torch.save(lk.torch.NeuralTexture.from_texture(texture).state_dict(), tmp_path / "state")
    module = lk.torch.NeuralTexture((np.int64(16), np.int64(16)), np.int64(9))
    module.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    restored = module.to_texture()
    assert (restored.dtype, restored.maps) == (texture.dtype, texture.maps)


@pytest.mark.cuda
@pytest.mark.parametrize("level", [0, 1])
def test_forward_and_backward_replay_from_a_graph(torch, level):
    module = lk.torch.NeuralTexture(CASE.size, CASE.channels, mips=True, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        module(level).square().mean().backward()
    torch.cuda.synchronize()
    module.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        module(level).square().mean().backward()
    with torch.no_grad():
        module.fine.uniform_(-1, 1)
    graph.replay()
    replayed = module.weights.grad.cpu().numpy()
    assert relative_error(replayed, gradients(module, module(level).square().mean())[3]) < 1e-5


def test_bad_tensors_are_named(module):
    fine, coarse, taps, *rest = arguments(module)
    with pytest.raises(ValueError, match="taps must be float32"):
        lk.torch.textures.decode(fine, coarse, taps.double(), *rest)
    with pytest.raises(ValueError, match=r"fine grid must be float32 \[7, 12, 10\]"):
        lk.torch.textures.decode(fine[1:], coarse, taps, *rest)
    with pytest.raises(ValueError, match="features must be two even numbers"):
        lk.torch.textures.decode(fine[..., 1:], coarse, taps, *rest)


def test_a_narrow_texture_continues_and_returns_unchanged(torch, device):
    texture = lk.textures.Texture(Case((21, 10), 3, (14, 12, 2), "float16").model(), device)
    module = lk.torch.NeuralTexture((21, 10), 3, texture.bits_per_texel, device=device)
    module.load_state_dict(
        lk.torch.NeuralTexture.from_texture(texture, keep_ranges=True).state_dict()
    )
    with torch.no_grad():
        module.fine += 0.2  # under half a step of narrow codes, and over one of wide ones
        uv = torch.rand(50, 2, device=device)
        torch.testing.assert_close(module.sample(uv), texture.sample(uv), atol=3e-3, rtol=0)
        np.testing.assert_allclose(module().cpu(), texture.decode(0, "float32").numpy(), atol=3e-3)
    np.testing.assert_array_equal(module.to_texture().model.latents, texture.model.latents)
