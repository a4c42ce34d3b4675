from functools import partial

import numpy as np

from lightkiln import textures
from lightkiln.bench.texture_cases import Case
from lightkiln.textures.layout import FEATURE_COUNTS
from operations.drawing import Call, operation

DTYPES = ("uint8", "uint16", "float16", "float32")
FILTERS = ("nearest", "stochastic", "bilinear", "trilinear")


def draw_case(dice, most=140):
    return Case(
        (dice.size(1, most), dice.size(1, most // 2)),
        dice.size(1, 16),
        dice.pick(*FEATURE_COUNTS) + dice.pick((), (2,)),
        dice.pick("int8", "fp8", "float16"),
        dice.pick(*DTYPES),
        cell=dice.pick(4, 4, 2),
        mips=dice.pick("", "shared", "own"),
    )


def draw_texture(dice):
    case = draw_case(dice)
    texture = textures.Texture(case.model(), dice.device)
    return case, texture, dice.pick(0, int(dice.random.integers(texture.model.layout.levels)))


@operation("textures.Texture.decode", out=True, inputs=False)
def decode(dice):
    _, texture, level = draw_texture(dice)
    width, height = texture.level_size(level)
    x, y = dice.size(0, width - 1), dice.size(0, height - 1)
    region = dice.pick(None, (x, y, dice.size(1, width - x), dice.size(1, height - y)))
    return Call(partial(texture.decode, level, dice.pick(*DTYPES), region=region))


@operation("textures.Texture.compare")
def compare(dice):
    case, texture, level = draw_texture(dice)
    call = partial(texture.compare, level=level, ignore_masked=dice.flag())
    return Call(call, source=case.source(level=level))


@operation("textures.Texture.compare_levels")
def compare_levels(dice):
    case, texture, _ = draw_texture(dice)
    return Call(lambda source: list(texture.compare_levels(source)), source=case.source())


@operation("textures.Texture.sample", out=True)
def sample(dice):
    _, texture, _ = draw_texture(dice)
    count, address = dice.size(0, 300), dice.pick("wrap", "clamp")
    call = partial(
        texture.sample, filter=dice.pick(*FILTERS), address=address, dtype=dice.pick(*DTYPES)
    )
    lod = dice.pick(0.7, dice.floats(count, high=9))
    return Call(call, uv=dice.floats(count, 2, high=2), lod=lod)


@operation("textures.generate_mips")
def generate_mips(dice):
    source = draw_case(dice).source()
    return Call(textures.generate_mips, material=np.concatenate([source, source]))


@operation("textures.compress", slow=True)
def compress(dice):
    case = draw_case(dice, most=70)
    options = {"mips": bool(case.mips), "weights": case.weights, "device": dice.device}
    options["alpha_channel"] = dice.pick(None, 0)

    def call(**keywords):
        texture = textures.compress(**keywords, steps=12, **options)
        return [texture.decode(dtype=dtype) for dtype in DTYPES]

    return Call(call, material=case.source(), bits_per_texel=dice.pick(1.0, 5.0, 17.0))
