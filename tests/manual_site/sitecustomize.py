"""All that is changed for the manual's examples: how long they train, and how large an orbit is.

manual.py puts this folder on PYTHONPATH, so that every Python which an example starts imports it.
"""

import sys

from lightkiln import spheres, textures, upscaler, voxels

STEPS = 60
UPSCALER_TRAINING = {"steps": 2, "size": 48, "unroll": 2, "clips": 2, "frames": 4, "samples": 2}


def change(owner, name, new):
    setattr(owner, name, new(getattr(owner, name)))


def capped(check):
    """These examples spell out their lengths, so a smaller default would not do."""

    def check_and_cap(recipe):
        check(recipe)
        for name, most in UPSCALER_TRAINING.items():
            object.__setattr__(recipe, name, min(getattr(recipe, name), most))

    return check_and_cap


change(upscaler.Recipe, "__post_init__", capped)
change(textures.Recipe, "default_steps", lambda _: lambda *_: STEPS)
change(spheres.fitting, "_CPU_STEPS", lambda _: STEPS)
change(spheres.fitting, "_GPU_STEPS", lambda _: STEPS)
change(voxels.fitting, "default_sizes", lambda old: lambda *a, **k: old(*a, **k) | {"steps": STEPS})

# Importing the commands anywhere else would hide an import that an example lacks.
if "lightkiln" in sys.orig_argv:
    from lightkiln.cli import drawing

    change(drawing, "FRAMES", lambda _: 3)
    change(drawing, "SIZE", lambda _: (48, 48))
