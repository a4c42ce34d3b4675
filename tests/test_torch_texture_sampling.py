"""Sampling with gradients."""

from dataclasses import replace

import numpy as np
import pytest

import lightkiln as lk
from lightkiln.bench.results import relative_error
from lightkiln.bench.texture_cases import Case
from lightkiln.reference import texture_sampling
from lightkiln.reference import textures as reference
from lightkiln.testing.textures import as_reference
from lightkiln.textures.sampling import FILTERS
from lightkiln.textures.synthetic import brick_wall

CASE = Case((45, 26), 7, (10, 6), "float16", "float32", mips="own", curves=True)
RANDOM = np.random.default_rng(0)
UV = (RANDOM.integers(-100, 600, (400, 2)) / 512).astype(np.float32)  # exact in every product
LOD = (RANDOM.integers(0, 40, 400) / 8).astype(np.float32)


def module_of(model, device):
    texture = lk.textures.Texture(model, device)
    return lk.torch.NeuralTexture.from_texture(texture, keep_ranges=True), texture


@pytest.fixture
def places(torch, device):
    return [torch.tensor(each, device=device, requires_grad=True) for each in (UV, LOD)]


@pytest.mark.parametrize("cell", [2, 4])
def test_the_module_samples_and_decodes_as_its_texture(cell, places, device):
    module, texture = module_of(replace(CASE, cell=cell).model(), device)
    for filter in FILTERS:
        options = {"filter": filter, "address": "clamp", "seed": 3, "linear": True}
        found = module.sample(*places, **options).detach().cpu()
        np.testing.assert_array_equal(found, texture.sample(UV, LOD, **options))
    for level in range(texture.levels):
        expected = texture.decode(level).numpy()
        np.testing.assert_array_equal(module(level).detach().cpu(), expected)
        np.testing.assert_allclose(module.to_texture().decode(level).numpy(), expected, atol=1e-6)


@pytest.mark.parametrize(("scale", "stops"), [(1, 0), (1e-12, 0), (1e12, 0), (1, 15)])
def test_gradients_match_the_reference_at_any_scale(scale, stops, places, device, torch):
    model = CASE.model()
    model.ranges[list(model.hdr), 1:] += stops
    twin, (module, _) = as_reference(model), module_of(model, device)
    kinks = [reference.kink_distance(twin, level) for level in range(twin.levels)]
    texels, _ = texture_sampling.footprint(twin, UV, LOD, "trilinear", "wrap")
    clear = (
        np.apply_along_axis(lambda at: kinks[at[0]][at[2], at[1]], -1, texels).min(axis=1) > 6e-3
    )
    weights = np.random.default_rng(1).normal(size=(400, 7)) * scale * clear[:, None]

    samples = module.sample(*places, filter="trilinear", linear=True)
    (samples * torch.tensor(weights, device=device)).sum().backward()
    exact, to_uv, to_lod = texture_sampling.sample_backward(
        twin, UV, LOD, weights, "trilinear", "wrap", True
    )
    pairs = [
        ([module.fine, module.coarse, module.mip_latents], exact.latents),
        ([module.taps, module.mip_taps], exact.taps),
        ([module.mip_offsets], exact.offsets),
        ([module.weights], exact.weights),
        ([module.biases], exact.biases),
        (places[:1], to_uv),
        (places[1:], to_lod),
    ]
    for tensors, expected in pairs:
        found = torch.cat([tensor.grad.flatten() for tensor in tensors]).cpu().numpy()
        # Those of `lightkiln compare`; the CPU's is doubled, as the HDR curve magnifies errors.
        assert relative_error(found, expected.ravel()) < (2e-5 if device == "cpu" else 4e-3)


def test_gradients_pass_the_hdr_limit_as_in_the_reference(torch):
    model = CASE.model()
    model.ranges[list(model.hdr), 1:] += 20
    module, _ = module_of(model, "cpu")
    samples = module.sample(torch.tensor(UV))
    assert (samples[:, list(model.hdr)] == 65504).all()
    samples.sum().backward()
    exact, _, _ = texture_sampling.sample_backward(
        as_reference(model), UV, 0, np.ones(samples.shape), "nearest", "wrap"
    )
    np.testing.assert_allclose(module.biases.grad[128:], exact.biases[128:], rtol=1e-5)


def test_a_stochastic_samples_gradient_goes_to_the_texel_drawn(places, device, torch):
    module, _ = module_of(replace(CASE, curves=False).model(), device)
    module.ranges[:, 2], module.ranges[:, 3] = -torch.inf, torch.inf
    samples = module.sample(*places, filter="stochastic", seed=5)
    samples.sum().backward()
    # The output layer is linear, so its gradients add up to the samples again.
    rebuilt = (module.weights * module.weights.grad).sum(dim=1) + module.biases * module.biases.grad
    expected = (samples - module.ranges[:, 1]).sum(dim=0)
    torch.testing.assert_close(rebuilt[128:135], expected, atol=0.05, rtol=0)
    assert not places[0].grad.any()


def test_many_samples_sum_like_few(device, torch):
    module, _ = module_of(CASE.model(), device)
    gradients = []
    for repeats in (1, 300):
        module.zero_grad()
        uv = torch.tensor(UV, device=device).expand(repeats, -1, -1)
        module.sample(uv, 1).mean().backward()
        gradients.append([module.fine.grad.cpu().numpy(), module.mip_taps.grad.cpu().numpy()])
    assert max(map(relative_error, *gradients)) < 2e-3


def test_a_state_loads_into_a_fresh_module_whatever_its_mips_hold(device, torch):
    module, texture = module_of(CASE.model(), device)
    fresh = lk.torch.NeuralTexture(CASE.size, 7, features=CASE.features, mips=True, device=device)
    assert fresh.layout != module.layout
    fresh.load_state_dict(module.state_dict())
    np.testing.assert_array_equal(fresh(4).detach().cpu(), texture.decode(4).numpy())
    with pytest.raises(ValueError, match=r"the state is that of Layout\(size=\(45, 26\)"):
        lk.torch.NeuralTexture((46, 26), 7, features=CASE.features, mips=True).load_state_dict(
            module.state_dict()
        )
    with pytest.raises(ValueError, match=r"lod must broadcast to \[5\], got \[4\]"):
        fresh.sample(torch.zeros(5, 2, device=device), torch.zeros(4))


def test_no_samples_give_zero_gradients(device, torch):
    module, _ = module_of(CASE.model(), device)
    module.sample(torch.empty(0, 2, device=device)).sum().backward()
    assert not any(parameter.grad.any() for parameter in module.parameters())


def test_it_passes_opcheck_and_compiles_to_one_graph(places, device, torch):
    module, _ = module_of(CASE.model(), device)
    operands = [
        tensor.detach().requires_grad_(n < 5) for n, tensor in enumerate(module._operands())
    ]
    given = (*operands, *places, module._shape, "trilinear", "wrap", 0, 0b111000, 0)
    results = torch.library.opcheck(
        torch.ops.lightkiln.texture_sample.default, given, atol=1e-3, rtol=1e-3
    )
    assert set(results.values()) == {"SUCCESS"}

    def loss(uv, lod):
        return module.sample(uv, lod, filter="trilinear", linear=True).square().mean()

    inputs = [*places, module.fine, module.weights]
    eager, compiled = (
        torch.autograd.grad(function(*places), inputs)
        for function in (loss, torch.compile(loss, fullgraph=True))
    )
    for found, expected in zip(compiled, eager, strict=True):
        assert relative_error(found.cpu().numpy(), expected.cpu().numpy()) < 1e-3


def test_a_texture_and_a_pose_are_learnt_through_a_renderer(device, torch, tmp_path):
    torch.manual_seed(0)
    image = torch.tensor(brick_wall(32).texels[..., :3] / 255, dtype=torch.float32, device=device)

    def photograph(uv):
        grid, planes = 2 * uv[None, None] - 1, image.permute(2, 0, 1)[None]
        return torch.nn.functional.grid_sample(planes, grid, "bilinear", "border", False)[0, :, 0].T

    module = lk.torch.NeuralTexture((32, 32), 3, mips=True).to(device)
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(200):
        uv = torch.rand(1024, 2, device=device)
        optimizer.zero_grad()
        (
            module.sample(uv, filter="bilinear", address="clamp") - photograph(uv)
        ).square().mean().backward()
        optimizer.step()
    module.to_texture().save(tmp_path / "learnt.lkt")
    assert lk.textures.load(tmp_path / "learnt.lkt", device).compare(image).psnr() > 27

    shift = torch.tensor([0.03, -0.02], device=device, requires_grad=True)
    optimizer = torch.optim.Adam([shift], 0.002)
    for _ in range(60):
        optimizer.zero_grad()
        (
            module.sample(uv + shift, filter="bilinear", address="clamp") - photograph(uv)
        ).square().mean().backward()
        optimizer.step()
    assert shift.abs().max() < 0.004
