import numpy as np
import pytest

from lightkiln.bench import voxel_scenes
from lightkiln.bench.voxel_scenes import SKY_DEPTH, photograph
from lightkiln.projection import project, rays_through

SIZE = (64, 48)
CAPTURES = [voxel_scenes.forward_facing, voxel_scenes.surrounded]
SETUPS = [voxel_scenes.forward_facing_setup, voxel_scenes.surrounded_setup]


def surface_points(camera, depth):
    """[H, W, 3]: what each pixel's centre sees."""
    centers = np.stack(np.meshgrid(*map(np.arange, camera.size)), axis=-1) + 0.5
    origins, directions = rays_through(camera, centers)
    return origins + directions * (depth / (directions @ camera.camera_to_world[:3, 2]))[..., None]


def bilinear(image, positions):
    at = np.clip(positions - 0.5, 0, np.array(image.shape[1::-1]) - 1.001)
    (x, y), (u, v) = at.astype(int).T, (at % 1).T[..., None]
    upper = (1 - u) * image[y, x] + u * image[y, x + 1]
    return (1 - v) * upper + v * ((1 - u) * image[y + 1, x] + u * image[y + 1, x + 1])


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_capture_is_opaque_and_holds_out_every_eighth_view(capture, device):
    scene = capture(SIZE, 9, device)
    assert np.flatnonzero(scene.is_test).tolist() == [0, 8]
    assert all(image.shape == (48, 64, 4) and image[..., 3].min() == 255 for image in scene.images)
    assert scene.points is None
    assert scene.near is None


@pytest.mark.parametrize("capture", CAPTURES)
def test_the_seed_names_the_scene_whatever_its_size(capture, device):
    first, again, other = (capture((32, 24), 1, device, seed) for seed in (1, 1, 2))
    larger = capture(SIZE, 1, device, 1)
    assert np.array_equal(first.images[0], again.images[0])
    assert np.array_equal(first.cameras[0].camera_to_world, larger.cameras[0].camera_to_world)
    halved = larger.images[0].reshape(24, 2, 32, 2, 4).mean(axis=(1, 3))
    assert np.abs(halved - first.images[0]).mean() < 3
    assert np.abs(halved - other.images[0]).mean() > 10


@pytest.mark.parametrize("setup", SETUPS)
def test_depth_through_the_camera_lands_on_the_things_of_the_world(setup, device):
    world, cameras = setup(SIZE, 3)
    for camera in cameras:
        depth = photograph(world, camera, device)[1]
        near = depth < 40
        points = surface_points(camera, depth)[near]
        gaps = [np.abs(points[:, 2])]
        for thing in world.things[2:]:
            local = np.abs((points - thing.center) @ thing.turn) / thing.half_sizes
            gauge = {
                "BOX": local.max(axis=1),
                "ELLIPSOID": np.linalg.norm(local, axis=1),
                "CYLINDER": np.maximum(np.hypot(local[:, 0], local[:, 2]), local[:, 1]),
            }[thing.fields["shape"].name]
            gaps.append(np.abs(gauge - 1) * thing.half_sizes.min())
        # A pixel spans 2e-2 of the depth. What is left is float32's rounding.
        assert (np.min(gaps, axis=0) / depth[near]).max() < 2e-5


@pytest.mark.parametrize("setup", SETUPS)
def test_neighbouring_pictures_agree_best_where_the_cameras_say(setup, device):
    world, cameras = setup((128, 96), 64)
    (first, depth), (second, _) = (photograph(world, c, device) for c in cameras[1:3])
    positions, seen = project(cameras[2], surface_points(cameras[1], depth))

    def error(shift):
        return np.abs(bilinear(second, positions[seen] + shift) - first[seen]).mean()

    assert error((0, 0)) < 8  # levels, with what one view hides from the other
    assert all(error((0, 0)) < error(s) for s in [(0.25, 0), (-0.25, 0), (0, 0.25), (0, -0.25)])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("setup", SETUPS)
def test_views_have_texture_and_depth_and_nothing_against_the_lens(setup, seed, device):
    world, cameras = setup((32, 24), 12, seed)
    for camera in cameras:
        picture, depth = photograph(world, camera, device)
        assert depth.min() > 1.2
        assert np.quantile(depth, 0.97) > 4 * np.quantile(depth, 0.03)
        assert 3 < np.abs(np.diff(picture.astype(int), axis=1)).mean() < 25


def test_forward_facing_views_are_nearly_parallel_and_see_no_sky(device):
    world, cameras = voxel_scenes.forward_facing_setup((16, 12), 32)
    assert min(camera.camera_to_world[1, 2] for camera in cameras) > np.cos(np.radians(10))
    assert max(photograph(world, camera, device)[1].max() for camera in cameras) < 40


def test_surrounding_views_go_all_the_way_round_under_a_sky(device):
    world, cameras = voxel_scenes.surrounded_setup((16, 12), 48)
    x, y, z = np.transpose([camera.camera_to_world[:3, 3] for camera in cameras])
    assert np.histogram(np.arctan2(y, x), 12, (-np.pi, np.pi))[0].min() >= 2
    assert np.ptp(z) > 1
    sky = np.mean([photograph(world, camera, device)[1] == SKY_DEPTH for camera in cameras])
    assert 0.1 < sky < 0.4


@pytest.mark.parametrize(("size", "views", "name"), [((0, 4), 2, "size"), (SIZE, 0, "views")])
def test_bad_arguments_are_named(size, views, name):
    with pytest.raises(ValueError, match=name):
        voxel_scenes.surrounded(size, views, "cpu")
