"""The program that calls pycolmap: `python colmap_worker.py SCRATCH`.

It has a process of its own because COLMAP logs a great deal, trusts the counts in a damaged model
until time or memory runs out, and aborts on some errors. It does what SCRATCH/job.json says, and
leaves model.json and points.npz there, or else error.txt.
"""

import json
import re
import resource
import sys
from collections import Counter, defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

# An identifier, a pose, a camera, and a name that ends with a suffix.
_IMAGE_LINE = re.compile(r"\s*([0-9]+)\s+(?:\S+\s+){8}(.*\.[A-Za-z]+)\s*")
_SEED = 0
_QUATERNION_TOLERANCE = 1e-2  # text models may keep few digits
_FEATURE_SIDE = 1600
_MOST_EXTRACTORS = 8  # each holds a pyramid of its image
_MOST_FOR_ALL_PAIRS = 150
_FEWEST_FOR_FULL_LENS = 10  # photos from one camera; fewer leave eight parameters ill determined


def read(colmap: Any, scratch: Path) -> Any:
    files = sorted((scratch / "model").iterdir())
    size = sum(file.stat().st_size for file in files)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _limit(resource.RLIMIT_AS, mapped + 2**29 + 40 * size)
    _limit(resource.RLIMIT_CPU, 10 + size // 2**20)
    _limit(resource.RLIMIT_CORE, 0)
    model = colmap.Reconstruction(scratch / "model")
    if files[0].suffix == ".bin":
        # COLMAP reads past the end of a file without noticing, and makes up what is not there.
        model.write_binary(scratch)
        for file in files:
            if file.stat().st_size < (scratch / file.name).stat().st_size:
                raise ValueError(f"{file.name} ends early")
    else:
        _check_listed_images(model, scratch / "model/images.txt")
    return model


def pose(colmap: Any, scratch: Path, folder: str, names: list[str], threads: int) -> Any:
    colmap.set_random_seed(_SEED)
    database = scratch / "database.db"
    # Left to itself, COLMAP gives each photo without EXIF a camera of its own.
    groups = defaultdict(list)
    for name in names:
        guess = colmap.infer_camera_from_image(Path(folder, name))
        groups[guess.width, guess.height, guess.focal_length].append(name)
    for group in groups.values():
        lens = "OPENCV" if len(group) >= _FEWEST_FOR_FULL_LENS else "SIMPLE_RADIAL"
        colmap.extract_features(
            database,
            folder,
            group,
            camera_mode=colmap.CameraMode.SINGLE,
            reader_options={"camera_model": lens},
            extraction_options={
                "max_image_size": _FEATURE_SIDE,
                "num_threads": min(threads, _MOST_EXTRACTORS),
            },
        )
    match = colmap.match_sequential if len(names) > _MOST_FOR_ALL_PAIRS else colmap.match_exhaustive
    match(
        database,
        matching_options={"num_threads": threads},
        verification_options={"ransac": {"random_seed": _SEED}},
    )
    options = {"num_threads": threads, "random_seed": _SEED}
    models = colmap.incremental_mapping(database, folder, scratch / "sparse", options).values()
    model = max(models, key=lambda model: model.num_reg_images(), default=colmap.Reconstruction())
    # Mapping holds principal points in the middle, as they are ill determined until the end.
    uses = Counter(image.camera_id for image in model.images.values() if image.has_pose)
    if min(uses.values(), default=0) >= _FEWEST_FOR_FULL_LENS:
        adjustment = colmap.BundleAdjustmentOptions(refine_principal_point=True)
        adjustment.ceres.solver_options.num_threads = threads
        colmap.bundle_adjustment(model, adjustment)
    return model


def _check_listed_images(model: Any, file: Path) -> None:
    """COLMAP cuts a name at its first space, and may take an image's line for another's points."""
    for line in file.read_text("utf-8").splitlines():
        if match := _IMAGE_LINE.fullmatch(line):
            if not model.exists_image(int(match[1])):
                raise ValueError(f"the image before {match[2]} lacks its line of points")
            model.image(int(match[1])).name = match[2]


def _limit(kind: int, most: int) -> None:
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (most if soft == resource.RLIM_INFINITY else min(most, soft), hard))


def _camera_to_world(image: Any) -> Any:
    pose = image.cam_from_world()
    if not abs(pose.rotation.norm() - 1) < _QUATERNION_TOLERANCE:
        raise ValueError(f"the rotation of {image.name} is not a unit quaternion")
    pose.rotation.normalize()
    return pose.inverse().matrix().tolist()


def _export(model: Any, scratch: Path) -> None:
    images = [
        {
            "name": image.name,
            "pose": _camera_to_world(image),
            "model": image.camera.model.name,
            "size": [image.camera.width, image.camera.height],
            "parameters": dict(
                zip(
                    image.camera.params_info.replace(",", " ").split(),
                    image.camera.params,
                    strict=True,
                )
            ),
        }
        for image in model.images.values()
        if image.has_pose
    ]
    points = [point for _, point in sorted(model.points3D.items())]
    np.savez(
        scratch / "points.npz",
        positions=np.array([point.xyz for point in points], np.float64).reshape(-1, 3),
        colors=np.array([point.color for point in points], np.uint8).reshape(-1, 3),
    )
    (scratch / "model.json").write_text(json.dumps(images))


def main(scratch: Path) -> None:
    job = json.loads((scratch / "job.json").read_text())
    try:
        work: Any = {"read": read, "pose": pose}[job.pop("task")]
        _export(work(import_module("pycolmap"), scratch, **job), scratch)
    except Exception as error:
        (scratch / "error.txt").write_text(str(error) or repr(error), "utf-8", "replace")
        sys.exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
