"""Random paints and finishes. Lengths are output pixels at an object's first distance."""

import colorsys
import math

import numpy as np

from lightkiln.upscaler.scenes.atlas import Atlas
from lightkiln.upscaler.scenes.dice import Dice
from lightkiln.upscaler.scenes.tables import TILE_SIDE, Fields, Filter, Floats, Pattern

_CRISP = 1e5
_PAINTS = {
    Pattern.STRIPES: 3,
    Pattern.CHECKERS: 3,
    Pattern.GRID: 2,
    Pattern.BRICKS: 2,
    Pattern.RINGS: 1.5,
    Pattern.SPOKES: 1,
    Pattern.DOTS: 1.5,
    Pattern.CELLS: 2,
    Pattern.BLOBS: 1.5,
    Pattern.CONTOURS: 1,
    Pattern.GLYPHS: 5,
}
_CUTOUTS = {
    Pattern.STRIPES: 4,
    Pattern.GRID: 4,
    Pattern.SPOKES: 2,
    Pattern.RINGS: 1,
    Pattern.DOTS: 1,
    Pattern.CELLS: 1,
    Pattern.BLOBS: 3,
    Pattern.CONTOURS: 2,
    Pattern.GLYPHS: 2,
}
_VALIDATION_ONLY = {Pattern.ARCS: 4.0}


class Style:
    """The palette and the habits that the objects of one scene share."""

    def __init__(self, dice: Dice, atlas: Atlas, *, lit: bool) -> None:
        self.dice, self.atlas, self.lit = dice, atlas, lit
        self.brightness = dice.log_uniform(0.06, 3) if dice.chance(0.3) else dice.uniform(0.4, 1.1)
        self.upright = dice.chance(0.35)  # edges lie along the pixel grid, or nearly
        self._hue, self._hue_spread = dice.random(), dice.choice((0.1, 0.3, 1, 1, 1))
        self._saturation = dice.choice((0.15, 0.3, 0.45, 0.6, 0.8, 1))
        self._darkest = dice.uniform(0.4, 0.75) if dice.chance(0.2) else dice.uniform(0.05, 0.3)
        self._detail = dice.log_uniform(0.7, 1.6)  # scales periods and texels
        self._gloss = dice.choice((0, 0.2, 0.4, 0.8))
        self._glow = dice.choice((0, 0, 0.08, 0.25))
        self._filter = dice.pick({Filter.NEAREST: 1, Filter.BILINEAR: 3, Filter.TRILINEAR: 5})
        images, patterns = dice.log_uniform(1, 12), dice.log_uniform(1, 8)
        self._kinds = {"image": images, "pattern": patterns, "both": 2, "smooth": 0.6, "flat": 0.7}
        self._extra_patterns = _VALIDATION_ONLY if atlas.validation else {}

    def color(self, low: float = 0.0, high: float = 1.0) -> Floats:
        """A linear colour from that part of the palette's range of lightness."""
        dice = self.dice
        hue = (self._hue + self._hue_spread * dice.uniform(-0.5, 0.5)) % 1
        value = self._darkest + (1 - self._darkest) * dice.uniform(low, high)
        saturation = self._saturation * min(dice.uniform(0.1, 1.1), 1)
        return np.square(colorsys.hsv_to_rgb(hue, saturation, value))

    def slant(self) -> float:
        """An angle in the image's plane."""
        dice = self.dice
        if not dice.chance(0.85 if self.upright else 0.25):
            return dice.angle()
        return dice.choice((0, 0, math.pi / 2)) + dice.choice((0, dice.gauss(0, 0.06)))

    def tile(self) -> int:
        generated, count = self.atlas.generated, len(self.atlas.means)
        cropped = count > generated and self.dice.chance(0.5)
        return self.dice.randrange(*((generated, count) if cropped else (0, generated)))

    def cutout(self) -> Fields:
        """Fences, wires, spokes, foliage or lettering."""
        kind = self.dice.pick(_CUTOUTS | self._extra_patterns)
        line = self.dice.log_uniform(0.2, 4) if self.dice.chance(0.5) else self.dice.uniform(0.7, 3)
        period = max(self.dice.log_uniform(7, 60), 3 * line)
        return self._pattern(kind, period, line / period / 2)

    def surface(self, *, busy: bool = False) -> Fields:
        """A paint and a finish. `busy` is for what fills much of the image, and is rarely plain."""
        dice = self.dice
        kind = dice.pick(self._kinds | ({"smooth": 0.25, "flat": 0.15} if busy else {}))
        light, dark = self.color(0.6, 1), self.color(0, 0.4)
        paper, ink = dice.choice(((light, dark), (dark, light), (light, self.color())))
        fields: Fields = {"paper": paper, "tint": paper, "ink": ink}
        if kind in ("pattern", "both"):
            fields["pattern"] = self._paint_pattern()
            fields["tint"] = dice.choice((paper, 0.5 * paper, self.color()))
        elif kind == "smooth":
            fields["pattern"] = self.gradient()
        else:
            fields["pattern"] = {"seed": dice.getrandbits(31), "sharpness": _CRISP}
        if kind == "image":
            fields["paper"] = fields["tint"] = self.color(0.4, 0.9)
        if kind in ("image", "both"):
            fields |= self.image(1 if kind == "image" else dice.uniform(0.3, 0.9))
        if dice.chance(self._glow) and not busy:
            self.set_glowing(fields)
        if self.lit and dice.chance(0.92):
            return fields | self._finish()
        return self.unlit(fields)

    def unlit(self, fields: Fields) -> Fields:
        return fields | {name: self.brightness * fields[name] for name in ("paper", "tint", "ink")}

    def set_glowing(self, fields: Fields) -> None:
        strongest = 300 if self.dice.chance(0.15) else 6
        strength = self.brightness * self.dice.log_uniform(0.5, strongest)
        fields["emission"] = strength * self.color(0.8, 1)
        if "kind" not in fields["pattern"]:
            fields["pattern"]["width"] = math.inf  # ink, which is what glows, covers it all

    def gradient(self) -> Fields:
        kind = self.dice.choice((Pattern.STRIPES, Pattern.RINGS, Pattern.BLOBS))
        pattern = self._pattern(kind, self.dice.log_uniform(30, 400), 0.25)
        return pattern | {"sharpness": 1.2 if kind == Pattern.BLOBS else 2}

    def image(self, strength: float) -> Fields:
        dice, tile = self.dice, self.tile()
        texel = self._detail * dice.log_uniform(0.55, 2.4)
        if self._filter == Filter.NEAREST:
            texel *= dice.log_uniform(1, 4)
        elif self._filter == Filter.TRILINEAR:
            texel *= dice.log_uniform(0.6, 1)
        mean = self.atlas.means[tile] + 0.02
        strength = min(strength, 0.97)  # black texels still show their lighting
        return {
            "filter": self._filter,
            "tile": tile,
            "tile_mapping": self._mapping(texel, self.slant(), 1, TILE_SIDE),
            "tile_gain": strength / (mean if dice.chance(0.6) else mean.mean()),
            "tile_floor": 1 - strength,
        }

    def _finish(self) -> Fields:
        dice = self.dice
        fields: Fields = {"lit": 1, "bump_rate": 1 / dice.log_uniform(2, 25)}
        if glossy := dice.chance(self._gloss):
            shininess = dice.log_uniform(8, 1500)
            fields |= {"shininess": shininess, "specular": shininess * dice.log_uniform(0.01, 0.2)}
            fields["mirror"] = dice.uniform(0.15, 0.9) if dice.chance(0.3) else 0
        if dice.chance(0.45 if glossy else 0.15):
            fields["bump"] = dice.log_uniform(0.03, 0.3) * (1 if fields.get("mirror") else 4)
        return fields

    def _paint_pattern(self) -> Fields:
        dice = self.dice
        kind = dice.pick(_PAINTS | self._extra_patterns)
        period = dice.log_uniform(2, 100) if dice.chance(0.4) else dice.log_uniform(6, 36)
        period = max(self._detail * period, 2)
        line = min(dice.log_uniform(0.5, 5) / period / 2, 0.2)
        broad = kind in (Pattern.STRIPES, Pattern.RINGS, Pattern.SPOKES) and dice.chance(0.6)
        pattern = self._pattern(kind, period, 0.25 if broad else line)
        if kind != Pattern.GLYPHS and dice.chance(0.15):
            pattern["sharpness"] = dice.log_uniform(2, 12)
        return pattern

    def _pattern(self, kind: Pattern, period: float, width: float) -> Fields:
        dice = self.dice
        angle, aspect = self.slant(), dice.log_uniform(0.5, 2) if dice.chance(0.25) else 1
        if kind == Pattern.GLYPHS:  # a capital is 1.4 cells tall
            period, width = dice.log_uniform(5, 30) / 1.4, dice.uniform(0.05, 0.13)
            angle, aspect = angle if dice.chance(0.4) else 0, dice.uniform(0.75, 1.1)
        elif kind == Pattern.CHECKERS:
            period, width = max(0.7 * period, 1), 1
        elif kind == Pattern.BLOBS:
            width = dice.uniform(0.3, 0.55)
        elif kind == Pattern.DOTS:
            width = dice.uniform(0.1, 0.4)
        centered = kind in (Pattern.RINGS, Pattern.SPOKES)
        wavy = kind != Pattern.GLYPHS and dice.chance(0.2)
        rate = dice.log_uniform(0.03, 0.4)
        return {
            "kind": kind,
            "seed": dice.getrandbits(31),
            "width": width,
            "sharpness": _CRISP,
            "mapping": self._mapping(period, angle, aspect, 0.5 if centered else 8),
            "ripple": dice.uniform(0.02, 0.12) / rate if wavy else 0,
            "ripple_rate": rate,
        }

    def _mapping(self, unit: float, angle: float, aspect: float, shift: float) -> list[list[float]]:
        cos, sin = math.cos(angle) / unit, math.sin(angle) / unit
        u, v = self.dice.uniform(-shift, shift), self.dice.uniform(-shift, shift)
        return [[cos / aspect, sin / aspect, u], [-sin, cos, v]]
