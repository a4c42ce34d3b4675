"""`lightkiln textures batch`, `voxels batch` and `spheres batch`"""

import inspect
import os
import signal
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from lightkiln.batch.sharing import Outcome, share
from lightkiln.batch.slots import CHECKPOINT_SUFFIX, slots_for
from lightkiln.cli import batch_options, spheres, textures, voxels
from lightkiln.cli.batch_item import run_apart
from lightkiln.cli.common import AsJson, print_json
from lightkiln.ranks import launched, local_device

_STATUSES = "done", "skipped", "failed"
# The single commands' parameters that cannot be the same for all items.
_OF_ONE_ITEM = {"path", "output", "checkpoint", "resume", "cameras", "view", "host", "port"}
# A rank that is done waits for the rest, as torchrun would wait only five minutes for other
# machines. This is the most days whose milliseconds fit 32 bits.
_PATIENCE = timedelta(days=24)


def _command(
    words: tuple[str, str],
    single: Callable[..., None],
    check: Callable[[dict[str, Any], str], None],
    formats: Sequence[str],
    summary: str,
) -> Callable[..., None]:
    """A command that has the options of `single`, and runs it on each item as `words`."""

    def batch(
        context: typer.Context,
        items: Annotated[list[Path], typer.Argument(help=f"Each as for `{' '.join(words)}`.")],
        output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
        *,
        format: str = formats[0],
        overwrite: Annotated[
            bool,
            typer.Option("--overwrite", help="Make again what was not made with these options."),
        ] = False,
        device: Annotated[
            str | None,
            typer.Option(help="cpu, cuda or cuda:N. By default each rank's own GPU, if any."),
        ] = None,
        as_json: AsJson = False,
        **values: Any,
    ) -> None:
        options, flags = _given(context, values)

        def work(item: Path, draft: Path) -> Any:
            own = [f"--output={draft}", "--json"]
            own += [f"--device={where.partition(':')[0]}"] * (device is not None)
            own += ["--resume"] * draft.with_name(draft.name + CHECKPOINT_SUFFIX).exists()
            result = run_apart([*words, *flags, *own, "--", str(item)], where, draft.stem)
            return _relocated(result, output, where)

        try:
            with launched(_PATIENCE) as ranks:
                with ranks.together():
                    check(values, f".{format}")
                    where = local_device(device)
                    slots = slots_for(items, output, f".{format}", options, overwrite)
                # Rank 0's, as machines may list a folder in different orders.
                slots, flags = ranks.gather((slots, flags))[0]
                outcomes = share(ranks, work, slots, where)
                with ranks.together():  # torchrun ends all ranks as soon as one fails
                    if ranks.leads:
                        _print_summary(outcomes, as_json)
        except KeyboardInterrupt:
            print("interrupted: repeat the command to go on", file=sys.stderr)
            raise typer.Exit(128 + signal.SIGINT) from None
        if any(outcome.status == "failed" for outcome in outcomes):
            raise typer.Exit(1)

    own = dict(inspect.signature(batch).parameters)
    del own["values"]
    choice = own.pop("format")
    if len(formats) > 1:
        kind: Any = Literal[tuple(formats)]
        option = typer.Option(case_sensitive=False, help="Of the files.")
        own["format"] = choice.replace(annotation=Annotated[kind, option])
    inherited = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(single).parameters.items()
        if name not in own and name not in _OF_ONE_ITEM
    ]
    parameters = [*own.values(), *inherited]
    batch.__dict__["__signature__"] = inspect.Signature(parameters)
    batch.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    batch.__doc__ = f"{summary} Under torchrun the ranks share them; finished ones are skipped."
    return batch


def _given(context: typer.Context, values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Those of `values` that are not defaults: by their flags, and as a command line."""
    options: dict[str, Any] = {}
    flags = []
    for parameter in context.command.params:
        value, flag = values.get(parameter.name or ""), parameter.opts[0]
        if value is None or value == parameter.default:
            continue
        options[flag] = value
        if isinstance(value, bool):
            flags.append(flag if value else parameter.secondary_opts[0])
        else:
            flags += [f"{flag}={each}" for each in (value if parameter.multiple else [value])]
    return options, flags


def _relocated(summary: Any, folder: Path, device: str) -> Any:
    """A command's summary, naming its files where they are about to be, and its GPU as we do."""
    if not isinstance(summary, dict):
        return summary
    result = {key: _relocated(value, folder, device) for key, value in summary.items()}
    if isinstance(result.get("file"), str):
        result["file"] = str(folder / Path(result["file"]).name)
    if result.get("device") == "cuda:0":
        result["device"] = device
    return result


def _print_summary(outcomes: list[Outcome], as_json: bool) -> None:
    groups = {name: [each for each in outcomes if each.status == name] for name in _STATUSES}
    if as_json:
        print_json({name: [_entry(each) for each in group] for name, group in groups.items()})
    else:
        for name, group in groups.items():
            for each in group:
                print(f"{name:<7}  {each.item}: {each.error or ', '.join(map(str, each.files))}")
        print(", ".join(f"{len(group)} {name}" for name, group in groups.items()))
    sys.stdout.flush()
    if failed := groups["failed"]:
        line = f"error: {len(failed)} of {len(outcomes)} items failed"
        if len(outcomes) == 1 and os.path.isdir(failed[0].item):
            line += f"; if that is a library, pass {failed[0].item / '*'}"
        print(line, file=sys.stderr, flush=True)


def _entry(outcome: Outcome) -> dict[str, Any]:
    if outcome.status == "failed":
        return {"item": str(outcome.item), "error": outcome.error}
    files = [str(file) for file in outcome.files]
    return {"item": str(outcome.item), "files": files, "result": outcome.result}


of_textures = _command(
    ("textures", "compress"),
    textures.compress,
    batch_options.check_textures,
    ["lkt"],
    "Compress materials.",
)
of_spheres = _command(
    ("spheres", "fit"),
    spheres.fit,
    batch_options.check_spheres,
    ["lks", "ply"],
    "Fit spheres to scenes.",
)
of_voxels = _command(
    ("voxels", "fit"),
    voxels.fit,
    batch_options.check_voxels,
    ["lkv", "npz"],
    "Fit grids to scenes.",
)
