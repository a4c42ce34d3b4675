"""`Texture.sample`. The filters' values are judged with the kernels, in test_texture_kernels.py."""

import numpy as np
import pytest

import lightkiln as lk
from lightkiln.bench.texture_cases import Case
from lightkiln.reference import texture_sampling as reference
from lightkiln.testing.textures import as_reference
from lightkiln.textures import Texture
from lightkiln.textures.sampling import FILTERS

CASE = Case((64, 32), 7, mips="shared", curves=True)
UV = np.random.default_rng(0).uniform(-1, 2, (300, 2)).astype(np.float32)


@pytest.fixture
def texture(device):
    return Texture(CASE.model(), device)


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("curves", [False, True])
def test_texel_centres_give_the_decoded_texels(filter, curves, device):
    texture = Texture(Case((64, 32), 7, mips="own", curves=curves).model(), device)
    for level in range(texture.levels):
        uv = np.dstack(np.meshgrid(*((np.arange(n) + 0.5) / n for n in texture.level_size(level))))
        for dtype in ("uint8", "float32"):
            np.testing.assert_array_equal(
                texture.sample(uv, level, filter=filter, dtype=dtype),
                texture.decode(level, dtype).numpy(),
            )


@pytest.mark.parametrize("address", ["wrap", "clamp"])
def test_stochastic_samples_are_texels_drawn_by_their_trilinear_weights(texture, address):
    uv, lod, count = np.float32([0.003, 0.41]), 1.3, 40_000
    drawn = texture.sample(np.tile(uv, (count, 1)), lod, filter="stochastic", address=address)
    texels, weights = reference.footprint(as_reference(CASE.model()), uv, lod, "trilinear", address)
    assert weights.sum() == pytest.approx(1)
    for level, x, y in np.unique(texels, axis=0):
        share = (drawn == texture.decode(level, "float32").numpy()[y, x]).all(axis=1).mean()
        # Four standard deviations of a share, at the most.
        assert share == pytest.approx(
            weights[(texels == [level, x, y]).all(axis=1)].sum(), abs=0.01
        )


def test_a_seed_fixes_the_draws_on_both_devices(texture):
    first, again, other = (texture.sample(UV, 0.5, filter="stochastic", seed=n) for n in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert (first != other).any(axis=1).mean() > 0.5
    on_cpu = texture.to("cpu").sample(UV, 0.5, filter="stochastic", seed=1)
    np.testing.assert_allclose(first, on_cpu, atol=3e-3)


@pytest.mark.parametrize("count", [0, 1, 15, 17, 63, 65, 127, 129, 1025, 70_001])
def test_any_count_is_written_whole_and_no_further(texture, put, count):
    uv = np.resize(UV, (count, 2))
    out = put(np.full((count, 7), np.nan, np.float32))
    assert texture.sample(put(uv), 1.5, filter="trilinear", out=out) is out
    expected = np.resize(texture.sample(UV, 1.5, filter="trilinear"), (count, 7))
    np.testing.assert_array_equal(lk.tensors.to_numpy(out), expected)


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("address", ["wrap", "clamp"])
def test_wild_coordinates_have_a_meaning(texture, filter, address):
    options, far = {"filter": filter, "address": address}, float(address == "clamp")
    wild = np.float32([[np.nan, 0.3], [np.inf, -np.inf], [3e38, -3e38], [0.3, 0.3], [0.3, 0.3]])
    tame = np.float32([[0, 0.3], [0, 0], [far, 0], [0.3, 0.3], [0.3, 0.3]])
    np.testing.assert_array_equal(
        texture.sample(wild, np.float32([np.nan, 1, 1, np.inf, -np.inf]), **options),
        texture.sample(tame, np.float32([0, 1, 1, 6, 0]), **options),
    )


def test_a_hair_below_zero_wraps_to_the_last_texel(texture):
    np.testing.assert_array_equal(
        texture.sample(np.float32([-1e-12, -1e-12])), texture.decode(0, "float32").numpy()[-1, -1]
    )


def test_without_mips_every_level_of_detail_is_level_0(device):
    texture = Texture(Case((20, 12), 3).model(), device)
    np.testing.assert_array_equal(
        texture.sample(UV, 2.5, filter="trilinear"), texture.sample(UV, filter="bilinear")
    )


def test_linear_decoding_converts_srgb_channels_alone(texture):
    stored, linear = texture.decode(dtype="float32").numpy(), texture.decode(linear=True).numpy()
    light = np.where(stored <= 0.04045, stored / 12.92, (abs(stored + 0.055) / 1.055) ** 2.4)
    np.testing.assert_allclose(linear, np.dstack([light[..., :3], stored[..., 3:]]), atol=1e-6)


def test_torch_coordinates_give_torch_samples(texture, device, torch):
    uv = torch.tensor(UV, device=device).view(10, 30, 2)
    lod = torch.linspace(0, 4, 300, device=device).view(10, 30)
    found = texture.sample(uv, lod, filter="trilinear", dtype=torch.float16)
    assert (found.shape, found.dtype, found.device.type) == ((10, 30, 7), torch.float16, device)
    expected = texture.sample(uv.cpu().numpy(), lod.cpu().numpy(), filter="trilinear")
    np.testing.assert_array_equal(found.cpu(), expected.astype(np.float16))
    assert torch.equal(texture.sample(uv[:, ::2]), texture.sample(uv)[:, ::2])
    assert torch.equal(texture.sample(uv, lod[3, 0]), texture.sample(uv, lod[3, 0].item()))


@pytest.mark.cuda
def test_sampling_replays_from_a_graph(torch):
    texture, graph = Texture(CASE.model(), "cuda"), torch.cuda.CUDAGraph()
    uv = torch.zeros(300, 2, device="cuda")
    texture.sample(uv)
    with torch.cuda.graph(graph):
        found = texture.sample(uv)
    uv.copy_(torch.tensor(UV))
    graph.replay()
    np.testing.assert_array_equal(found.cpu(), texture.sample(UV))


@pytest.mark.parametrize(
    ("uv", "options", "message"),
    [
        (UV[:, :1], {}, r"uv must be \[\.\.\., 2\]"),
        (np.array(0.5), {}, r"uv must be \[\.\.\., 2\]"),
        (UV, {"lod": UV}, "lod must be a number, or have the shape of uv"),
        (UV, {"filter": "cubic"}, "filter must be one of nearest, stochastic"),
        (UV, {"address": "mirror"}, "address must be 'wrap' or 'clamp'"),
        (UV, {"seed": -1}, "seed must be"),
        (UV, {"dtype": "float64"}, "dtype must be"),
    ],
)
def test_bad_arguments_are_named(texture, uv, options, message):
    with pytest.raises(ValueError, match=f"sample: {message}"):
        texture.sample(uv, **options)


def test_an_output_of_the_wrong_shape_is_named(texture, put):
    with pytest.raises(ValueError, match="out must have the shape of uv, with 7 channels"):
        texture.sample(UV, out=put(np.empty((300, 6), np.float32)))
