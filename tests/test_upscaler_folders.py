"""Folders of frames."""

import shutil
from dataclasses import replace

import numpy as np
import OpenImageIO as oiio
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lightkiln.upscaler import Convention, FrameFolder, load_sequence, save_sequence
from lightkiln.upscaler.manifest import fields_for
from lightkiln.upscaler.sequence import PLANES
from panning import as_rendered, declare, panning, refill

FRAMES = panning(3)
BYTES = (FRAMES.color.clip(0, 1) * 255).astype(np.uint8)


@pytest.fixture
def folder(tmp_path):
    save_sequence(tmp_path / "shot", FRAMES)
    return tmp_path / "shot"


def write_channels(file, names):
    """They hold 1, 2, 3 and so on."""
    image = oiio.ImageBuf(np.full((32, 48, len(names)), range(1, len(names) + 1), np.float32))
    image.specmod().channelnames = tuple(names)
    assert image.write(str(file))


def test_saving_loses_nothing(put, tmp_path):
    color = np.concatenate([FRAMES.color, FRAMES.color[..., :1] / 8], axis=-1)
    depth = np.where(FRAMES.depth > 1.9, np.inf, FRAMES.depth)
    timing = {"exposure": np.float32([0.1, 2, 3]), "reset": np.array([False, True, False])}
    saved = replace(FRAMES, color=color, depth=depth, **timing, reversed_depth=True, loops=True)
    save_sequence(tmp_path / "a", replace(saved, **{p: put(getattr(saved, p)) for p in PLANES}))
    loaded = load_sequence(tmp_path / "a")
    for name, value in vars(replace(saved, name="a")).items():
        assert_array_equal(getattr(loaded, name), value, strict=True)
    with pytest.raises(FileExistsError, match="not empty"):
        save_sequence(tmp_path / "a", saved)


def test_names_as_renderers_write_them(folder):
    for plane in PLANES:
        shutil.rmtree(folder / plane)
    refill(folder / "Color", FRAMES.color, "Shot2_{}_1080p.EXR", first=9)
    refill(folder / "DEPTH", FRAMES.depth.astype(">f8"), "z.{:05}.npy", first=9)
    refill(folder / "motion", FRAMES.motion, "vec {}.exr", first=9)
    for litter in ("._Shot2_9_1080p.EXR", ".DS_Store", "Thumbs.db", "notes 1.txt"):
        (folder / "Color" / litter).write_text("not an image")
    text = (folder / "sequence.json").rename(folder / "Sequence.JSON").read_text()
    (folder / "Sequence.JSON").write_text(text, "utf-8-sig", newline="\r\n")

    frames = FrameFolder(folder)
    assert list(frames.numbers) == [9, 10, 11]
    for plane in ("color", "depth", "motion", "jitter"):
        assert_array_equal([getattr(frame, plane) for frame in frames], getattr(FRAMES, plane))
    assert frames[0].truth is None
    with pytest.raises(FileNotFoundError, match="needs a folder truth/"):
        load_sequence(folder)


def test_frames_are_read_only_when_asked_for(folder):
    (folder / "color/0002.exr").write_bytes(b"cut short")
    frames = FrameFolder(folder)
    assert_array_equal(frames[1].color, FRAMES.color[1])
    with pytest.raises(ValueError, match=r"color/0002\.exr"):
        frames[2]


@pytest.mark.parametrize(
    "convention",
    [Convention("clip", True, jitter_y=-1), Convention("uv", False, True, True, jitter_x=-1)],
)
def test_a_declared_convention_is_converted(folder, convention):
    motion, jitter = as_rendered(FRAMES, convention)
    refill(folder / "motion", motion)
    declare(folder, jitter=jitter.tolist(), **fields_for(convention))
    loaded = load_sequence(folder)
    assert_array_equal(loaded.motion, FRAMES.motion)
    assert_array_equal(loaded.jitter, FRAMES.jitter)


def test_integer_images(folder):
    shutil.rmtree(folder / "truth")
    refill(folder / "color", BYTES[..., :2], "{}.png")
    refill(folder / "depth", np.full((3, 32, 48), 13107, np.uint16), "{}.png")
    refill(folder / "motion", np.full((3, 32, 48, 4), (65535, 13107, 9, 0), np.uint16), "{}.png")
    with pytest.raises(ValueError, match='"ldr" is false'):
        FrameFolder(folder)
    declare(folder, ldr=None)
    with pytest.raises(ValueError, match=r'what 0 and 65535 stand for.*"range"'):
        FrameFolder(folder)[0]
    declare(folder, motion={"range": [-5, 5]})
    frames = FrameFolder(folder)
    assert frames.ldr
    assert_allclose(frames[1].color, BYTES[1][..., [0, 0, 0, 1]] / 255, 1e-6)
    assert_allclose(frames[1].depth, 0.2, 1e-6)
    assert (frames[1].motion == (5, -3)).all()  # an alpha of 0 does not blank it


@pytest.mark.parametrize("names", ["RG", "XY", "UV", "RGBA", "XYZ", "XYZW", "xyz"])
@pytest.mark.parametrize("layer", ["", "Vector."])
def test_motion_is_the_first_two_channels_by_name(folder, layer, names):
    write_channels(folder / "motion/0001.exr", [layer + name for name in names])
    assert (FrameFolder(folder)[1].motion == (1, 2)).all()


@pytest.mark.parametrize(
    ("plane", "names", "expected"),
    [
        ("color", "R G B Z", (1, 2, 3)),
        ("color", "View.Combined.B View.Combined.G View.Combined.R", (3, 2, 1)),
        ("color", "Y", (1, 1, 1)),
        ("depth", "A Z", 2),
        ("depth", "depth.Z A", 1),
        ("depth", "A distance", 2),
        ("depth", "R G B Z", 4),
    ],
)
def test_colour_and_depth_are_chosen_by_name(folder, plane, names, expected):
    for file in (folder / plane).iterdir():
        write_channels(file, names.split())
    assert (getattr(FrameFolder(folder)[1], plane) == expected).all()


@pytest.mark.parametrize(
    ("plane", "names"),
    [
        ("color", "AO.R AO.G AO.B Combined.R Combined.G Combined.B"),
        ("color", "X Y Z"),
        ("depth", "R G B Normal.Z"),
        ("motion", "R G B X Y"),
    ],
)
def test_ambiguous_channels_are_listed(folder, plane, names):
    write_channels(folder / plane / "0001.exr", names.split())
    with pytest.raises(ValueError, match=f"not clear which of .*{names.split()[0]}.* the {plane}"):
        FrameFolder(folder)[1]


def test_signed_integers_are_refused(folder):
    (folder / "motion/0001.exr").unlink()
    assert oiio.ImageBuf(np.ones((32, 48, 3), np.int16)).write(str(folder / "motion/0001.tif"))
    with pytest.raises(ValueError, match=r"0001\.tif: it holds int16"):
        FrameFolder(folder)[1]


def test_a_damaged_array_header_is_named(folder):
    refill(folder / "color", FRAMES.color)
    file = folder / "color/0001.npy"
    file.write_bytes(file.read_bytes().replace(b"3), }", b"3 , }"))
    with pytest.raises(ValueError, match=r"color/0001\.npy"):
        FrameFolder(folder)[1]


def test_ldr_floats_up_to_255_are_refused(folder):
    refill(folder / "color", BYTES.astype(np.float32))
    declare(folder, ldr=True)
    with pytest.raises(ValueError, match="far above 1"):
        FrameFolder(folder)


@pytest.mark.parametrize(
    ("name", "first"), [("f_{:04}.npy", -3), ("{}.npy", -1), ("shot-{}.npy", 9)]
)
def test_a_dash_is_a_sign_only_after_a_separator(folder, name, first):
    for plane in PLANES:
        refill(folder / plane, getattr(FRAMES, plane), name, first)
    assert FrameFolder(folder).numbers == range(first, first + 3)
    assert_array_equal(load_sequence(folder).color, FRAMES.color)


def test_two_counters_must_agree(folder):
    for number, phase in enumerate((1, 2, 0)):
        (folder / f"color/000{number}.exr").rename(folder / f"color/f{number}_phase{phase}.exr")
    with pytest.raises(ValueError, match="in different orders"):
        FrameFolder(folder)


@pytest.mark.parametrize("weights", [(1, 0), (1, 1, 1), (1, 0, 0), (1, 1, 1, 0.5)])
def test_depth_with_extra_channels(folder, weights):
    refill(folder / "depth", FRAMES.depth[..., None] * np.float32(weights), "{}.exr")
    assert_array_equal(load_sequence(folder).depth, FRAMES.depth)


def test_colours_beyond_float16_saturate(folder):
    refill(folder / "color", np.full(FRAMES.color.shape, 1e6, np.float32))
    assert (load_sequence(folder).color == 65504).all()


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("depth/0001.exr", "depth: frame 1 is missing"),
        ("color/0000.exr", "color: frame 0 is missing"),
        ("truth/0002.exr", "truth: frame 2 is missing"),
        ("*/0002.exr", "jitter has 3 entries, and there are 2 frames"),
        ("motion/*", "needs a folder motion/"),
        ("sequence.json", r'is missing; write \{"version": 1, "jitter"'),
    ],
)
def test_what_is_missing_is_named(folder, removed, message):
    for file in folder.glob(removed):
        file.unlink()
    with pytest.raises((OSError, ValueError), match=message):
        FrameFolder(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("1.npy", "0001.exr and 1.npy are both frame 1"),
        ("preview.png", "preview.png: its name has no frame number"),
        ("7.npy", "frame 3 is missing"),
    ],
)
def test_a_stray_image_is_named(folder, name, message):
    (folder / "color" / name).touch()
    with pytest.raises((OSError, ValueError), match=message):
        FrameFolder(folder)


@pytest.mark.parametrize(
    ("plane", "pixels", "message"),
    [
        ("color", BYTES[1], "holds integers, and the sequence is HDR"),
        ("color", np.ones((32, 48, 4)), "has 4 channels, and the first has 3"),
        ("depth", np.ones((48, 32)), "is 32x48, and the render size is 48x32"),
        ("depth", FRAMES.color[1], "its 3 channels differ"),
        ("depth", np.ones((32, 48), np.int64), r"got int64 \[32, 48\]"),
        ("depth", np.array([{}]), "Python objects"),
        ("motion", np.ones((32, 48)), "needs two channels"),
        ("truth", FRAMES.color[1], "is 48x32, and the output size is 96x64"),
    ],
)
def test_an_unusable_frame_is_named(folder, plane, pixels, message):
    (folder / plane / "0001.exr").unlink()
    np.save(folder / plane / "0001.npy", pixels)
    with pytest.raises(ValueError, match=f"{plane}/0001.npy: .*{message}"):
        load_sequence(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"jitter": None}, r'"jitter" is missing; write .*p \+ 0.5 - jitter'),
        ({"version": None}, '"version" is missing'),
        ({"version": 2, "novelty": 1}, "version must be 1, got 2"),
        ({"reversedDepth": True}, 'unknown field "reversedDepth"; .*reversed_depth'),
        ({"motion": {"yup": True}}, 'unknown field "motion.yup"'),
        ({"motion": {"space": "ndc"}}, "motion.space must be one of"),
        ({"jitter": [[0, 0], [0, 7], [0, 0]]}, r"jitter\[1\] must be \[x, y\]"),
        ({"exposure": [1, float("nan"), 1]}, r"exposure\[1\] must be a number"),
        ({"exposure": -1}, "exposure must be a number that is not negative"),
        ({"reset": [0, 2]}, r"reset\[0\] must be true or false"),
        ({"ldr": "false"}, "ldr must be true or false"),
        ({"output_size": [96.5, 64]}, r"output_size must be \[width, height\]"),
    ],
)
def test_a_bad_field_is_named(folder, fields, message):
    declare(folder, **fields)
    with pytest.raises(ValueError, match=f"sequence.json: {message}"):
        FrameFolder(folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{\n,}", "line 2"), ("[]", "not an object"), ('{"ldr": true, "ldr": false}', "given twice")],
)
def test_bad_json(folder, text, message):
    (folder / "sequence.json").write_text(text)
    with pytest.raises(ValueError, match=f"sequence.json: .*{message}"):
        FrameFolder(folder)
