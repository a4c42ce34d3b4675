import numpy as np
import pytest

from lightkiln import _native
from lightkiln.devices import device_number
from lightkiln.images import write_image
from lightkiln.tensors import empty, upload
from lightkiln.upscaler.jitter import jitter_sequence
from lightkiln.upscaler.scenes import render_sequence, texture_atlas
from lightkiln.upscaler.scenes.animation import Clock
from lightkiln.upscaler.scenes.dice import stream
from lightkiln.upscaler.scenes.scene import draw_scene
from lightkiln.upscaler.scenes.tables import TILE_SIDE, Pattern, Shape
from lightkiln.upscaler.sequence import PLANES


@pytest.fixture(scope="module")
def atlas():
    return texture_atlas()


@pytest.fixture(scope="module")
def validation_atlas():
    return texture_atlas(validation=True)


def scene_of(seed, atlas, size, frames, view=0):
    clock = Clock(stream(atlas.validation, seed, view), np.arange(-1.0, frames), frames)
    return draw_scene(clock, atlas, size, 1.0)


def sample_positions(clip, frame):
    """[H, W, 2] in render pixels."""
    width, height = clip.render_size
    return np.stack(np.meshgrid(range(width), range(height)), axis=-1) + 0.5 - clip.jitter[frame]


def mismatch(clip, frame, truth_frame, positions):
    """Between each sample and the truth's pixel at its position, where there is one."""
    pixels = np.floor(positions * clip.output_size / clip.render_size).astype(int)
    inside = ((pixels >= 0) & (pixels < clip.output_size)).all(axis=-1)
    x, y = pixels[inside].T
    return np.abs(clip.color[frame][inside].astype(float) - clip.truth[truth_frame][y, x]).mean()


@pytest.mark.parametrize("ldr", [False, True])
def test_planes_have_their_shapes_and_ranges(atlas, device, ldr):
    options = {"atlas": atlas, "samples": 2, "views": 5, "ldr": ldr, "device": device}
    clip = render_sequence(1, (101, 75), (150, 113), 3, **options)
    assert [(getattr(clip, name).shape, getattr(clip, name).dtype) for name in PLANES] == [
        ((3, 75, 101, 3), np.float16),
        ((3, 75, 101), np.float32),
        ((3, 75, 101, 2), np.float16),
        ((3, 113, 150, 3), np.float16),
    ]
    assert all(np.isfinite(getattr(clip, name)).all() for name in PLANES)
    assert clip.depth.min() > 0
    assert clip.ldr == ldr
    for plane in clip.color, clip.truth:
        assert plane.min() >= 0
        assert (plane.max() <= 1) == ldr


@pytest.mark.parametrize("seed", range(8))
def test_motion_is_where_the_object_was(atlas, device, seed):
    """Every pixel must follow one of its viewport's objects, from their poses in float64."""
    side, frames = 24, 12
    size = (2 * side, 2 * side)
    clip = render_sequence(seed, size, size, frames, atlas=atlas, samples=1, views=2, device=device)
    scene = scene_of(seed, atlas, (side, side), frames, view=1)
    for frame in 0, 5:
        now, before = (scene.poses[t, : scene.stages[t]["solids"]] for t in (frame, frame - 1))
        at = sample_positions(clip, frame)[:side, side:].reshape(-1, 2) - (1.5 * side, 0.5 * side)
        rays = np.pad(at / scene.stages[frame]["focal"], [(0, 0), (0, 1)], constant_values=1)
        points = rays * clip.depth[frame, :side, side:].reshape(-1, 1)
        back = np.linalg.inv(before["to_local"].astype(float)) @ now["to_local"]
        offsets = (points - now["center"][:, None]) @ back.swapaxes(1, 2)
        earlier = before["center"][:, None] + offsets
        expected = scene.stages[frame - 1]["focal"] * earlier[..., :2] / earlier[..., 2:] - at
        motion = clip.motion[frame, :side, side:].reshape(-1, 2)
        errors = np.abs(expected - motion).max(axis=-1).min(axis=0)
        assert (errors < 1e-3 * (1 + np.abs(motion).max(axis=-1))).all()  # float16 has 11 bits


@pytest.mark.parametrize("frame", [0, 7])
def test_motion_and_jitter_lead_to_the_same_paint(validation_atlas, device, frame):
    """For frame 0 that is in the last frame, since the sequence loops."""
    options = {"atlas": validation_atlas, "validation": True, "views": 2, "device": device}
    clip = render_sequence(3, (80, 80), (240, 240), 12, samples=2, ldr=True, **options)
    positions, motion = sample_positions(clip, frame), clip.motion[frame]
    exact = mismatch(clip, frame, frame - 1, positions + motion)
    for offset in (0.3, 0), (-0.3, 0), (0, 0.3), (0, -0.3):
        assert exact < mismatch(clip, frame, frame - 1, positions + motion + offset)
    assert exact < 0.7 * mismatch(clip, frame, frame - 1, positions)


def test_a_pixel_sees_its_centre_less_the_jitter(atlas, device):
    options = {"atlas": atlas, "samples": 4, "views": 2, "ldr": True, "device": device}
    clip = render_sequence(2, (64, 64), (192, 192), 6, **options)
    frame = np.abs(clip.jitter).min(axis=1).argmax()
    positions = sample_positions(clip, frame)
    for flipped in (2, 0), (0, 2):
        wrong = mismatch(clip, frame, frame, positions + flipped * clip.jitter[frame])
        assert mismatch(clip, frame, frame, positions) < 0.7 * wrong


@pytest.mark.parametrize("ldr", [False, True])
def test_jittered_still_frames_average_to_the_truth(atlas, device, ldr):
    size = (48, 48)
    options = {"atlas": atlas, "views": 4, "still": True, "ldr": ldr, "device": device}
    clip = render_sequence(5, size, size, 48, samples=1, loops=False, **options)
    truth = render_sequence(5, size, size, 1, samples=256, loops=False, **options)
    assert not clip.motion.any()
    assert (clip.truth == clip.truth[0]).all()
    error = np.abs(clip.color.mean(axis=0, dtype=float) - truth.truth[0]).mean()
    assert error < 0.3 * np.abs(clip.color.astype(float) - truth.truth[0]).mean()


def test_all_animation_has_the_period(atlas):
    for seed in range(30):
        clock = Clock(stream(False, seed), np.arange(-1.0, 48), 24)
        scene = draw_scene(clock, atlas, (100, 100), 2.0)
        for table in scene.stages, scene.poses:
            assert table[:24].tobytes() == table[24:].tobytes()


def test_the_seed_decides_everything(atlas, device):
    first, again, other = (
        render_sequence(seed, (20, 12), (40, 24), 3, atlas=atlas, samples=3, device=device)
        for seed in (4, 4, 5)
    )
    for name in (*PLANES, "jitter"):
        assert np.array_equal(getattr(first, name), getattr(again, name))
    assert not np.array_equal(first.truth, other.truth)


def test_validation_has_its_own_scenes_and_the_usual_jitter(atlas, validation_atlas):
    def kinds(atlas):
        objects = np.stack([scene_of(seed, atlas, (100, 100), 2).objects for seed in range(30)])
        patterns = {*objects["pattern"]["kind"].flat, *objects["cutout"]["kind"].flat}
        return set(objects["shape"].flat), patterns

    assert kinds(atlas) == (set(Shape) - {Shape.OCTAHEDRON}, set(Pattern) - {Pattern.ARCS})
    assert kinds(validation_atlas) == (set(Shape), set(Pattern))
    assert not {*map(bytes, atlas.texels)} & {*map(bytes, validation_atlas.texels)}
    cycle = jitter_sequence((16, 16), (32, 32))
    for seed in range(10):
        options = {"atlas": validation_atlas, "validation": True, "samples": 1}
        clip = render_sequence(seed, (16, 16), (32, 32), 32, **options)
        assert any(np.array_equal(clip.jitter, np.roll(cycle, i, axis=0)) for i in range(32))
        assert clip.motion.any(axis=(0, 3)).mean() > 0.5


def test_atlas_adds_crops_of_images_with_their_mips(atlas, tmp_path):
    write_image(tmp_path / "gray.png", np.random.default_rng(0).integers(0, 256, (90, 300), "u1"))
    write_image(tmp_path / "blank.png", np.zeros((8, 8, 4), np.uint8))
    (tmp_path / "notes.txt").write_text("not an image")
    larger = texture_atlas([tmp_path])
    assert len(larger.texels) == len(atlas.texels) + 3
    assert np.array_equal(larger.texels, texture_atlas([tmp_path]).texels)
    light = np.square(larger.texels[..., :3] / 256)
    assert np.allclose(light[:, : TILE_SIDE**2].mean(axis=1), light[:, -1], atol=0.005)  # a code
    assert larger.on(device_number("cpu")) is larger.on(device_number("cpu"))


def test_planes_stay_in_the_framework_of_like(atlas, device, torch):
    arguments = (6, (20, 12), (30, 18), 2)
    clip = render_sequence(*arguments, atlas=atlas, like=torch.empty(0, device=device))
    expected = render_sequence(*arguments, atlas=atlas, device=device)
    for name in PLANES:
        assert getattr(clip, name).device.type == device
        assert np.array_equal(getattr(clip, name).cpu().numpy(), getattr(expected, name))


@pytest.mark.cuda
@pytest.mark.parametrize("ldr", [False, True])
def test_gpu_agrees_with_cpu(atlas, ldr):
    options = {"atlas": atlas, "samples": 4, "views": 5, "ldr": ldr}
    cpu, gpu = (
        render_sequence(8, (161, 150), (242, 225), 3, device=device, **options)
        for device in ("cpu", "cuda")
    )
    for name in PLANES:
        close = np.isclose(getattr(gpu, name), getattr(cpu, name), rtol=0.01, atol=0.002)
        assert close.mean() > 0.99, name  # rounding moves a few samples across edges


def test_indices_in_tables_are_clamped(atlas, device):
    number = device_number(device)

    def trace(count, tile):
        scene = scene_of(0, atlas, (16, 16), 1)
        scene.stages["solids"] = scene.stages["objects"] = count
        scene.stages["mirrored_tile"] = scene.objects["tile"] = tile
        tables = (scene.stages[:, None], scene.objects[None], scene.poses[:, None])
        inputs = [table[..., None].view(np.uint8) for table in tables]
        inputs += [atlas.texels, np.zeros((1, 2), np.float32)]
        layouts = (((3,), "f2"), ((), "f4"), ((2,), "f2"), ((3,), "f2"))
        planes = [empty((1, 16, 16, *last), np.dtype(kind), number) for last, kind in layouts]
        tensors = (*(upload(values, number) for values in inputs), *planes)
        _native.upscaler_trace(tensors, None, 1, 1, False, 0)
        return planes[-1].numpy()

    capacity = len(scene_of(0, atlas, (16, 16), 1).objects)
    assert np.array_equal(trace(2**30, 2**30), trace(capacity, len(atlas.texels) - 1))
    assert np.array_equal(trace(-(2**30), -(2**30)), trace(1, 0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"seed": -1}, ValueError, "seed must be"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"render_size": (0, 8)}, ValueError, "render_size must be"),
        ({"output_size": (7, 8)}, ValueError, "output_size must be 1 to 3 times"),
        ({"output_size": (27, 16)}, ValueError, "output_size must be 1 to 3 times"),
        ({"output_size": (32, 32)}, ValueError, "output_size must be 1 to 3 times"),
        ({"frames": 0}, ValueError, "frames must be"),
        ({"samples": 0}, ValueError, "samples must be"),
        ({"views": 9}, ValueError, "views must be from 1 to 8"),
        ({"atlas": None}, TypeError, "atlas must come from texture_atlas"),
        ({"validation": True}, ValueError, "atlas must be made with validation=True"),
        ({"like": [1.0]}, TypeError, "like must be an array"),
        ({"device": "tpu"}, ValueError, "device must be"),
    ],
)
def test_bad_arguments_are_named(atlas, change, error, message):
    good = {"seed": 0, "render_size": (8, 8), "output_size": (16, 16), "frames": 1, "atlas": atlas}
    with pytest.raises(error, match=message):
        render_sequence(**good | change)


def test_bad_materials_are_named(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        texture_atlas([tmp_path])
    with pytest.raises(FileNotFoundError, match="absent"):
        texture_atlas([tmp_path / "absent.png"])
    with pytest.raises(TypeError, match="list of paths"):
        texture_atlas(tmp_path)
