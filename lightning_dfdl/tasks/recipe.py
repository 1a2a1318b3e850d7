"""What every recipe shares: its common options, its start and its ending."""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer

from lightning_dfdl._files import read_bytes as read_bytes
from lightning_dfdl._files import replacing, write_text
from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.reporting.terminal import mistakes_as_messages, print_table, printable

Out = Annotated[Path, typer.Option(help="Folder for the results.", file_okay=False)]
Seed = Annotated[int, typer.Option(help="Seed of every random choice.", min=0)]
Accelerator = Annotated[str, typer.Option(help="Lightning's accelerator: auto, cpu, gpu or mps.")]
Devices = Annotated[int, typer.Option(help="Number of devices.", min=1)]
Search = Annotated[int, typer.Option(help="Search alpha and beta in this many trials first.", min=0)]
Seeds = Annotated[int, typer.Option(help="How many seeds to run, counting up from --seed.", min=1)]
Quick = Annotated[bool, typer.Option("--quick", help="A smoke run of under a minute. Its figures mean nothing.")]


def run(main: Callable[..., None]) -> None:
    """Run ``main`` as a command whose options are its arguments."""
    quiet_lightning()
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(main)
    with mistakes_as_messages():
        app()


def quiet_lightning() -> None:
    """Drop the banners and hints that Lightning repeats for each of a recipe's many trainers."""
    import lightning  # noqa: F401  (it sets its loggers' levels when imported)

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for hint in ("does not have many workers", "smaller than the logging interval", "LeafSpec"):
        warnings.filterwarnings("ignore", message=f".*{hint}")


def trainer_options(accelerator: str, devices: int, *, spare_parameters: bool = False) -> dict[str, Any]:
    """Return the arguments of a Trainer that leaves no files behind, after checking that the hardware exists."""
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    from lightning_dfdl._launching import cluster_trainer

    options = {
        "accelerator": accelerator,
        "devices": devices,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
    }
    try:
        cluster_trainer(**options)
    except (MisconfigurationException, ValueError) as error:
        raise SetupError(
            f"Cannot use --accelerator {accelerator} --devices {devices}: {error} Try --accelerator cpu --devices 1."
        ) from error
    # Some recipes' networks have parts that a batch may not reach.
    return options | ({"strategy": "ddp_find_unused_parameters_true"} if devices > 1 and spare_parameters else {})


def choose(option: str, text: str, known: Iterable[str]) -> list[str]:
    """Split a comma-separated option, and check each name."""
    by_folded = {name.casefold(): name for name in known}
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name.casefold() not in by_folded:
            raise SetupError(f"{option} has no choice {name!r}. {suggest(name, by_folded.values())}")
    return list(dict.fromkeys(by_folded[name.casefold()] for name in names))


def prepare(out: Path) -> None:
    """Make sure that results can be written, before any time goes into them."""
    with replacing(out / ".writable") as scratch:
        scratch.touch()
    (out / ".writable").unlink(missing_ok=True)


def say(message: object) -> None:
    """Tell the user something beside the results, once however many ranks there are."""
    from lightning.pytorch.utilities import rank_zero_only

    if text := printable(message):
        rank_zero_only(print)(text, file=sys.stderr)


def spread(values: Any, digits: int = 3) -> str:
    """Return the mean and the standard deviation over seeds."""
    if values.isna().all():
        return "no data"
    return f"{values.mean():.{digits}f}" + (f" ± {values.std():.{digits}f}" if values.count() > 1 else "")


def finish(
    out: Path, title: str, table: pd.DataFrame, settings: Mapping[str, Any], shown: pd.DataFrame | None = None
) -> None:
    """Write the table to ``out/metrics.json``, and print it or what is ``shown`` in its place."""
    results = json.loads(table.to_json(orient="records"))
    write_text(out / "metrics.json", json.dumps({"title": title, "settings": settings, "results": results}, indent=2))
    print_table(table if shown is None else shown, title)
    print(f"Results are in {out}")
