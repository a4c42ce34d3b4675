"""Light baked into the kiln's points: a low sun, the evening sky, and the fire."""

import math
from collections.abc import Iterator

import numpy as np

from lightkiln import spheres
from lightkiln.camera import Camera, orbit
from lightkiln.demo.kiln import CENTER, WALL, Floats, Surface, from_arches
from lightkiln.tensors import upload
from lightkiln.textures.tones import to_srgb

NIGHT = (0.07, 0.08, 0.13)  # behind everything, in sRGB
_SUN, _SUNLIGHT = np.array([(0.36, -0.69, 0.63), (1.25, 1.08, 0.86)], np.float32)
_FIRE, _FIRELIGHT = np.array([(0, 0, 0.3), (1.1, 0.24, 0.03)], np.float32)
_SKY_RINGS = ((20, 7), (55, 5))  # of lamps: degrees of elevation, and how many
_SKYLIGHT = np.array([0.6, 0.66, 1.05], np.float32)
_GLINT = np.array([0.62, -0.55, 0.56], np.float32)  # the normal that mirrors the sun to the front
_LAMP_DISTANCE, _LAMP_SPAN = 3.0, 2.7


def shade(surface: Surface, texels: Floats, spacing: float, device: int) -> Floats:
    """sRGB [N, 3], from the linear `texels` [N, 9] of `glazed_tiles` at the surface's points."""
    albedo, bump, occlusion, roughness = texels[:, :3], 2 * texels[:, 3:6] - 1, *texels.T[6:8]
    bitangents = np.cross(surface.normals, surface.tangents)
    normals = surface.tangents * bump[:, :1] + bitangents * bump[:, 1:2]
    normals += surface.normals * bump[:, 2:]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)

    sky = [
        lamp.camera_to_world[:3, 2].astype(np.float32) * -1
        for elevation, count in _SKY_RINGS
        for lamp in orbit(CENTER, 1, count, size=(1, 1), elevation_degrees=elevation)
    ]
    lit = _unshadowed(surface, [_SUN, *sky], spacing, device)
    sun = next(lit)
    skylight = sum(seen * (normals @ lamp).clip(0) for lamp, seen in zip(sky, lit, strict=True))
    light = np.outer(sun * (normals @ _SUN).clip(0), _SUNLIGHT)
    light += np.outer(skylight * occlusion / len(sky), _SKYLIGHT)
    light += np.outer(_firelight(surface.positions, normals), _FIRELIGHT)
    glint = sun * (1 - roughness) ** 2 * np.exp(60 * (normals @ _GLINT - 1))

    radiance = albedo * light + np.outer(glint, _SUNLIGHT) + np.outer(7 * surface.heat, _FIRELIGHT)
    return to_srgb(1 - np.exp(-1.5 * radiance)[None]).clip(0, 1).reshape(-1, 3)


def _unshadowed(
    surface: Surface, directions: list[Floats], spacing: float, device: int
) -> Iterator[Floats]:
    """For each distant lamp, how much of it each point sees, by the depth of the lamp's view."""
    count, side = len(surface.positions), math.ceil(_LAMP_SPAN / spacing / 1.5)
    centers = upload(surface.positions, device)
    radii = upload(np.full(count, spacing, np.float32), device)
    blank = upload(np.zeros((count, 1), np.float32), device)
    lifted = surface.positions + 4 * spacing * surface.normals  # or each would shade its neighbours
    for direction in directions:
        eye = CENTER + _LAMP_DISTANCE * direction
        pose = Camera.look_at(eye, CENTER, size=(side, side)).camera_to_world
        scale = side / _LAMP_SPAN
        view = Camera(pose, scale, scale, side / 2, side / 2, side, side, orthographic=True)
        depth = spheres.render(centers, radii, blank, view, far=2 * _LAMP_DISTANCE).depth.numpy()
        x, y, z = pose[:3, :3].T.astype(np.float32) @ (lifted - eye.astype(np.float32)).T
        row, column = ((scale * each + side / 2).astype(int).clip(0, side - 1) for each in (y, x))
        nearest = depth[row, column]
        yield np.where(nearest > 0, np.clip(1 - (z - nearest) / (4 * spacing), 0, 1), 1)


def _firelight(positions: Floats, normals: Floats) -> Floats:
    """It reaches what is within the wall, and what sees the fire through an arch."""
    rays = positions - _FIRE
    distance, reach = np.linalg.norm(rays, axis=1), np.hypot(rays[:, 0], rays[:, 1])
    at_wall = _FIRE + rays * (WALL / np.maximum(reach, WALL))[:, None]
    through = np.clip(0.5 - from_arches(at_wall) / 0.04, 0, 1)
    seen = np.where((reach < WALL) & (positions[:, 2] < 0.55), 1, through)
    facing = (-(rays * normals).sum(axis=1) / distance).clip(0)
    return np.asarray(seen * facing / (distance**2 + 0.1), np.float32)
