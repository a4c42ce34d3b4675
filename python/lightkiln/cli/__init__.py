"""The `lightkiln` command."""

import sys
import warnings

import typer

from lightkiln import __version__
from lightkiln.cli import (
    batches,
    demo,
    measure,
    poses,
    spheres,
    system,
    textures,
    upscaler,
    view,
    voxel_export,
    voxels,
)

app = typer.Typer(
    help="Neural rendering kernels in C and CUDA.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(system.info)
app.command()(measure.compare)
app.command()(measure.bench)
app.command()(poses.poses)
app.command()(view.view)
app.add_typer(textures.app, name="textures")
app.add_typer(spheres.app, name="spheres")
voxels.app.command()(voxel_export.export)
app.add_typer(voxels.app, name="voxels")
app.add_typer(upscaler.app, name="upscaler")
textures.app.command()(batches.of_textures)
spheres.app.command()(batches.of_spheres)
voxels.app.command()(batches.of_voxels)


def main() -> None:
    """Run a command. Bad input ends with one line on stderr and a status other than 0."""
    warnings.showwarning = lambda message, *_, **__: print(f"notice: {message}", file=sys.stderr)
    arguments = sys.argv[1:]
    if arguments == ["--version"]:
        print("lightkiln", __version__)
        sys.exit(0)
    if arguments in ([], ["textures"], ["spheres"], ["voxels"], ["upscaler"]):
        arguments.append("--help")
    try:
        sys.exit(app(arguments, prog_name="lightkiln", standalone_mode=False))
    except (OSError, ValueError, RuntimeError, MemoryError, ModuleNotFoundError) as error:
        status, message = 1, str(error) or type(error).__name__
    except Exception as error:
        # Typer's usage errors have no public base class.
        if not hasattr(error, "format_message"):
            raise
        status, message = 2, f"{error.format_message()} (see --help)"
    print("error:", *message.splitlines(), file=sys.stderr)
    sys.exit(status)
