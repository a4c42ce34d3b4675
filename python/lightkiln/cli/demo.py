"""`lightkiln demo`"""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from lightkiln import textures
from lightkiln.cli.common import AsJson, Device, print_json, resolve
from lightkiln.cli.textures import print_summary, summarize
from lightkiln.files import check_writable
from lightkiln.images import write_image
from lightkiln.textures.synthetic import brick_wall

_ERROR_GAIN = 8
_PANEL, _CAPTION, _GAP, _PAPER = 256, 22, 6, 32  # texels, but for the last, a grey level
_CPU_STEPS = 3200  # seconds on two cores, and under a minute without AVX2


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")] = Path(
        "lightkiln-demo"
    ),
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Generate a material, compress it, and draw source, result and error."""
    device = resolve(device)
    file, picture = output / "bricks.lkt", output / "bricks.png"
    output.mkdir(parents=True, exist_ok=True)
    for path in (file, picture):
        check_writable(path)

    side, steps = (_PANEL, _CPU_STEPS) if device == "cpu" else (1024, None)
    material, start = brick_wall(side), time.perf_counter()
    textures.compress(material, steps=steps, device=device, progress=True).save(file)
    seconds = time.perf_counter() - start
    texture = textures.load(file, device)
    write_image(picture, _contact_sheet(material, texture.decode().numpy()))

    summary = summarize(texture, material, file, seconds)
    if as_json:
        print_json(summary | {"picture": str(picture)})
    else:
        print_summary(summary)
        print(f"{picture}: source, result and error")


def _contact_sheet(material: textures.Material, decoded: NDArray[Any]) -> NDArray[np.uint8]:
    """A column per map, each showing its top left corner at full size."""
    source, result = material.texels[:_PANEL, :_PANEL], decoded[:_PANEL, :_PANEL]
    error = (_ERROR_GAIN * np.abs(result.astype(int) - source)).clip(0, 255)
    rows = {"source": source, "result": result, f"error x{_ERROR_GAIN}": error}
    return np.vstack(
        [
            np.hstack(
                [
                    _panel(
                        texels[..., entry.first : entry.first + entry.count],
                        f"{entry.name}: {kind}",
                    )
                    for entry in material.maps
                ]
            )
            for kind, texels in rows.items()
        ]
    )


def _panel(texels: NDArray[Any], caption: str) -> NDArray[np.uint8]:
    import OpenImageIO as oiio

    panel = np.full((_CAPTION + _PANEL + _GAP, _PANEL + 2 * _GAP, 3), _PAPER, np.uint8)
    panel[_CAPTION:-_GAP, _GAP:-_GAP] = texels
    canvas = oiio.ImageBuf(panel)
    oiio.ImageBufAlgo.render_text(canvas, _GAP, _CAPTION - _GAP, caption, 14)
    return np.asarray(canvas.get_pixels("uint8"))
