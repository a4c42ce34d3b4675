"""Decoding and comparing through the public interface."""

import pickle

import numpy as np
import pytest

import lightkiln as lk
from lightkiln.bench.texture_cases import Case
from lightkiln.reference import textures as reference
from lightkiln.textures import Texture, layout

CASE = Case((37, 21), 5)


@pytest.fixture
def texture(device):
    return Texture(CASE.model(), device)


def test_decode_gives_an_array_in_the_sources_dtype(texture, device):
    decoded = texture.decode()
    assert isinstance(decoded, lk.Array)
    assert (decoded.shape, decoded.dtype) == ((21, 37, 5), np.uint8)
    assert decoded.device == texture.device
    assert texture.device.startswith(device)


@pytest.mark.parametrize("source_dtype", layout.TEXEL_DTYPES, ids=str)
@pytest.mark.parametrize("dtype", layout.TEXEL_DTYPES, ids=str)
def test_compare_measures_the_image_as_written(texture, dtype, source_dtype):
    source = Case(CASE.size, 5, dtype=source_dtype.name).source()
    result = texture.compare(source, dtype=dtype)
    np.testing.assert_array_equal(result.image, texture.decode(dtype=dtype).numpy())
    np.testing.assert_allclose(
        result.mse, reference.mean_squared_error(result.image, source), rtol=1e-5
    )


@pytest.mark.parametrize("dtype", layout.TEXEL_DTYPES, ids=str)
def test_a_texture_has_no_error_against_its_own_texels(texture, dtype):
    result = texture.compare(texture.decode(dtype=dtype))
    assert isinstance(result.image, lk.Array)
    assert not result.mse.numpy().any()
    assert result.psnr() == np.inf


def test_what_is_not_measured_may_hold_anything(texture):
    source = Case(CASE.size, 5, dtype="float32").source()
    options = {"valid": [True, False, True, True, True], "ignore_masked": True}
    clean = texture.compare(source, **options)
    source[..., 1] = np.nan
    source[source[..., 4] == 0, :4] = np.inf
    np.testing.assert_allclose(texture.compare(source, **options).mse, clean.mse, rtol=1e-12)
    assert clean.mse[1] == 0
    assert clean.psnr() == pytest.approx(-10 * np.log10(clean.mse.sum() / 4))
    assert clean.psnr(texture.maps[1]) == pytest.approx(-10 * np.log10(clean.mse[3:].mean()))


def test_texture_survives_pickling_and_moving(texture):
    expected = texture.decode().numpy()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(texture)).decode().numpy(), expected)
    assert abs(texture.to("cpu").decode().numpy().astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.decode(level=1), "level must be 0"),
        (lambda t: t.decode(dtype=np.int32), "dtype must be uint8, uint16, float16 or float32"),
        (lambda t: t.decode(dtype="texel"), "dtype is not supported"),
        (lambda t: t.decode(dtype="float16", out=t.decode()), "out must be float16"),
        (lambda t: t.compare(CASE.source().astype(float)), "source's dtype must be"),
        (
            lambda t: t.compare(CASE.source()[1:]),
            r"source must be .* H=21, W=37, C=5 .* got uint8 \[20, 37, 5\]",
        ),
        (lambda t: t.compare(CASE.source(), valid=[0, 2]), "valid must be 5 booleans"),
        (lambda t: t.to("gpu"), "device must be 'cpu', 'cuda' or 'cuda:N'"),
    ],
)
def test_bad_arguments_are_named(texture, call, message):
    with pytest.raises(ValueError, match=message):
        call(texture)
