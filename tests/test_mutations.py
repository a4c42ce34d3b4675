"""Whatever is done to a file, it loads and can be used, or is refused by name; within caps.

LIGHTKILN_MUTATIONS=N tries N times as many inputs, and LIGHTKILN_MUTATIONS=M:N the batches from M
up to N. An input that fails is kept, and the message says where.
"""

import os
import shutil
from collections import Counter
from functools import partial
from random import Random

import numpy as np
import pytest

from mutation import samples
from mutation.files import mutate
from mutation.sandbox import LOADED, REFUSED, Sandbox

BATCHES = range(*map(int, os.environ.get("LIGHTKILN_MUTATIONS", "1").split(":")))

# By a stored file's format: its reader, how it is copied, and the inputs in a batch.
STORED = {
    "lightkiln.texture": ("texture", samples.stored, 120),
    "lightkiln.spheres": ("cloud", samples.stored, 150),
    "lightkiln.voxels": ("grid", samples.stored, 150),
    "lightkiln.voxel-fit": ("voxel_fit", samples.stored_fit, 120),
    "lightkiln.upscaler": ("weights", samples.stored, 50),
    "lightkiln.upscaler-training": ("upscaler_training", samples.stored, 12),
}
SUBJECTS = {
    "exact-lkv": ("grid", samples.exact_grid, 100),
    "forward-lkv": ("grid", samples.forward_grid, 100),
    "npz": ("grid", partial(samples.svox2, np.savez), 120),
    "compressed-npz": ("grid", partial(samples.svox2, np.savez_compressed), 60),
    "our-ply": ("cloud", samples.our_ply, 100),
    "ascii-ply": ("cloud", partial(samples.ply, "ascii"), 100),
    "binary-ply": ("cloud", partial(samples.ply, "binary_little_endian"), 100),
    "material-folder": ("material", samples.material_folder, 60),
    "manifest": ("material", samples.manifest, 150),
    "gltf": ("material", partial(samples.gltf, False), 120),
    "glb": ("material", partial(samples.gltf, True), 80),
    "sequence": ("sequence", samples.sequence, 100),
    "nerfstudio": ("scene", samples.nerfstudio, 100),
    "blender": ("scene", samples.blender, 40),
    "nsvf": ("scene", samples.nsvf, 50),
    "llff": ("scene", samples.llff, 40),
    "binary-colmap": ("scene", partial(samples.colmap, "binary"), 4),
    "text-colmap": ("scene", partial(samples.colmap, "text"), 4),
    "photos": ("photos", samples.photos, 2),
    **{name: ("image", write, 60) for name, write in samples.IMAGES.items()},
}
# The .npy files are what the textures decode to.
FILES = sorted(file for file in samples.DATA.iterdir() if file.suffix != ".npy")


@pytest.fixture(scope="module")
def sandbox():
    yield (sandbox := Sandbox())
    sandbox.close()


def campaign(sandbox, folder, name, reader, write, count):
    (sound := folder / "sound").mkdir()
    entry = write(sound).relative_to(sound)
    shutil.copytree(sound, folder / "start")  # as readers may write beside what they read
    verdicts, failures = Counter(), []
    for seed in range(BATCHES.start * count, BATCHES.stop * count):
        copy = shutil.copytree(folder / "start", folder / str(seed))
        changed = mutate(copy, Random(f"{name} {seed}"))
        verdict, details = sandbox.attempt(reader, copy / entry, sound / entry)
        verdicts[verdict] += 1
        if verdict in (LOADED, REFUSED):
            shutil.rmtree(copy)
        else:
            failures.append(f"{changed} {verdict}:\n{details[-1500:]}")
    print(name, dict(verdicts))
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    assert count < 40 or verdicts[REFUSED], "the changes are all harmless"
    assert count < 100 or verdicts[LOADED], "the changes are all caught, perhaps by a checksum"


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_stored_files(sandbox, tmp_path, file):
    reader, copy, count = STORED[samples.stored_format(file)]
    if reader == "upscaler_training":
        pytest.importorskip("torch")
    campaign(sandbox, tmp_path, file.name, reader, partial(copy, file), count)


@pytest.mark.parametrize("name", SUBJECTS)
def test_other_inputs(sandbox, tmp_path, name):
    campaign(sandbox, tmp_path, name, *SUBJECTS[name])
