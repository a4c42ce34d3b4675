"""The first half of the story: a material colours spheres, and views of those become voxels."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightkiln import spheres, textures, voxels
from lightkiln.camera import Camera
from lightkiln.demo import kiln
from lightkiln.demo.lighting import NIGHT, shade
from lightkiln.demo.pictures import depth_colors, mosaic
from lightkiln.demo.record import Record
from lightkiln.demo.scales import Scale
from lightkiln.devices import device_name
from lightkiln.images import resize_image
from lightkiln.metrics import over_background, score_view
from lightkiln.scene import Scene
from lightkiln.spheres.sampling import averaged
from lightkiln.tensors import upload
from lightkiln.textures.synthetic import glazed_tiles
from lightkiln.textures.tones import quantized

_HELD_OUT_EVERY = 16
_DISTANCE, _FOV_DEGREES, _TARGET = 3.9, 34, (0, 0, 0.5)
_NEAR, _FAR = 2.0, 6.0
_HIGHEST = math.radians(55)
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def compress_tiles(scale: Scale, record: Record, file: Path) -> textures.Texture:
    material, device = glazed_tiles(scale.texels), device_name(record.device)
    with record.timing("textures", "compress"):
        texture = textures.compress(
            material,
            steps=scale.texture_steps,
            mips=True,
            device=device,
            progress=True,
            recipe=scale.texture_recipe,
        )
    texture.save(file)
    comparison = texture.compare(material)
    record.figures["textures"] = {
        "size": texture.size,
        "channels": len(texture.channels),
        "source_bytes": material.texels.nbytes,
        "bytes": file.stat().st_size,
        "psnr": comparison.psnr(),
    }
    record.pictures |= {"texels": material.texels, "decoded": np.asarray(comparison.image)}
    return texture


def tile_spheres(
    texture: textures.Texture, scale: Scale, record: Record, file: Path
) -> spheres.Cloud:
    surface, device = kiln.kiln(scale.spacing), record.device
    uv = upload(surface.uv, device)
    lod = upload(np.log2(surface.footprints * np.float32(scale.texels)), device)
    with record.timing("textures", "sample"):
        texels = texture.sample(uv, lod, filter="trilinear", linear=True)
    texels = texels.numpy()
    colors = shade(surface, texels, scale.spacing, device)

    # Neighbours blend over a third of a radius of depth, which hides their rims.
    gamma, ones = scale.spacing / 3 / (_FAR - _NEAR), np.ones(len(colors), np.float32)
    cloud = spheres.Cloud(
        surface.positions, 0.85 * scale.spacing * ones, colors, ones, gamma, _NEAR, _FAR, NIGHT
    )
    cloud.save(file)
    record.figures["spheres"] = {"count": len(colors), "bytes": file.stat().st_size}

    side = scale.supersampling * scale.view_side
    portrait = _camera(kiln.FRONT + 0.2, math.radians(16), side)
    zoom = 0.04 / scale.spacing  # so that as many spheres show at any scale
    close = replace(portrait, fx=zoom * portrait.fx, fy=zoom * portrait.fy)
    beads = replace(cloud, radii=0.55 * cloud.radii)
    for name, shown, camera in (("spheres", cloud, portrait), ("beads", beads, close)):
        record.pictures[name] = next(spheres.draw(shown, [camera], device_name(device)))
    return cloud


def _camera(azimuth: float, elevation: float, side: int) -> Camera:
    level = math.cos(elevation)
    toward = np.array([level * math.cos(azimuth), level * math.sin(azimuth), math.sin(elevation)])
    eye = _TARGET + _DISTANCE * toward
    return Camera.look_at(eye, _TARGET, size=(side, side), fov_degrees=_FOV_DEGREES)


def photograph(cloud: spheres.Cloud, scale: Scale, record: Record) -> Scene:
    """Views on a spiral around the cloud, of which some are held out."""
    # Most are low, as only those see in through the arches.
    elevations = _HIGHEST * np.linspace(0, 1, scale.views) ** 2
    cameras = [
        _camera(index * _GOLDEN_ANGLE, elevation, scale.view_side)
        for index, elevation in enumerate(elevations)
    ]
    centers, radii, colors = (
        upload(each, record.device) for each in (cloud.centers, cloud.radii, cloud.features)
    )
    size, image, images = (scale.supersampling * scale.view_side,) * 2, None, []
    for camera in cameras:
        camera = camera.resized(size)
        with record.timing("spheres", "render a view"):
            image = spheres.render(
                centers, radii, colors, camera, cloud.gamma, _NEAR, _FAR, out=image
            )
        images.append(_photo(image, scale.supersampling))
    held_out = np.arange(scale.views) % _HELD_OUT_EVERY == _HELD_OUT_EVERY // 2
    record.figures["spheres"] |= {"views": scale.views, "view_size": size}
    nine = [images[at * (scale.views - 1) // 8] for at in range(9)]
    record.pictures["views"] = over_background(resize_image(mosaic(nine, 3), size), NIGHT)
    return Scene(cameras, images, is_test=held_out)


def _photo(image: spheres.Rendering, samples: int) -> NDArray[np.uint8]:
    """RGBA with straight alpha, from a rendering over black."""
    rgba = averaged(np.dstack([image.color.numpy(), image.alpha.numpy()]), samples)
    rgba[..., :3] /= np.maximum(rgba[..., 3:], 1e-6)
    return quantized(rgba, np.uint8)


def fit_grid(scene: Scene, scale: Scale, record: Record, file: Path) -> voxels.Grid:
    with record.timing("voxels", "fit"):
        grid = voxels.fit(
            scene,
            device=device_name(record.device),
            recipe=scale.voxel_recipe,
            kind="bounded",
            background=NIGHT,
            center=kiln.CENTER,
            radius=kiln.RADIUS,
            progress=True,
        )
    grid.save(file)
    test = scene.test
    scores = [
        score_view(grid.render(camera).color.numpy(), image, NIGHT, with_ssim=False)["psnr"]
        for camera, image in zip(test.cameras, test.images, strict=True)
    ]
    record.figures["voxels"] = {
        "shape": grid.shape,
        "occupied": grid.density.shape[0],
        "bytes": file.stat().st_size,
        "training_views": len(scene.train),
        "test_views": len(test),
        "psnr": float(np.mean(scores)),
    }
    shown = len(test) // 2
    color, depth, alpha = (each.numpy() for each in grid.render(test.cameras[shown])[:3])
    record.pictures |= {
        "held out": over_background(test.images[shown], NIGHT),
        "fitted": color,
        "depth": depth_colors(depth, alpha),
    }
    return grid
