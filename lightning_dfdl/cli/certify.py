"""``dfdl certify``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lightning_dfdl.cli.factories import load_factory
from lightning_dfdl.errors import SetupError


def certify(
    model: Annotated[str, typer.Option(help="module:factory that returns the trained nn.Module.")],
    data: Annotated[str, typer.Option(help="module:factory that returns the data set.")],
    sigma: Annotated[float | None, typer.Option(help="Standard deviation of the noise, in the units of x.")] = None,
    n: Annotated[
        int, typer.Option("--n", "--samples", help="Noisy copies that are counted. Under torchrun, write --samples.")
    ] = 100_000,
    n0: Annotated[int, typer.Option(help="Noisy copies that select the class.")] = 100,
    failure_prob: Annotated[float, typer.Option(help="Chance that one certificate is false.")] = 0.001,
    radii: Annotated[
        list[str] | None, typer.Option(help="Stop each example once these radii are decided: 0,0.5,1")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="Most copies in a forward pass. By default, by trial.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of the noise.")] = 0,
    out: Annotated[Path | None, typer.Option(help="File for the rows. The same command resumes from it.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Image file for certified accuracy against radius.")] = None,
    accelerator: Annotated[str, typer.Option(help="Lightning's accelerator: auto, cpu, gpu or mps.")] = "auto",
    devices: Annotated[int | None, typer.Option(help="Devices a node. By default torchrun's, SLURM's, or 1.")] = None,
    num_nodes: Annotated[int | None, typer.Option(help="Nodes. By default torchrun's, SLURM's, or 1.")] = None,
    precision: Annotated[str, typer.Option(help="Lightning's precision, such as bf16-mixed.")] = "32-true",
    deletion: Annotated[float | None, typer.Option(help="For tokens, in place of --sigma: share deleted.")] = None,
    padding: Annotated[int, typer.Option(help="With --deletion: the id that fills a tensor of ids.")] = 0,
    bound: Annotated[str, typer.Option(help="top, or runner-up for larger radii among many classes.")] = "top",
    tolerance: Annotated[float | None, typer.Option(help="Count less, at the cost of about this much radius.")] = None,
    inputs: Annotated[str | None, typer.Option(help="Key or index of the input in a sample.")] = None,
    target: Annotated[str | None, typer.Option(help="Key or index of the label in a sample.")] = None,
    outputs: Annotated[str | None, typer.Option(help="For a model with one column: logits or probabilities.")] = None,
) -> None:
    """Certify a classifier's robustness by randomized smoothing: in the L2 norm, or in edits of tokens."""
    from lightning_dfdl import smoothing
    from lightning_dfdl.reporting.terminal import print_table
    from lightning_dfdl.smoothing.settings import Settings, parse_radii

    if (sigma is None) == (deletion is None):
        raise SetupError("Name one noise: --sigma for inputs that are numbers, or --deletion for tokens.")
    noise = None if deletion is None else smoothing.Deletion(deletion, padding=padding)
    method: dict[str, Any] = {"noise": noise, "bound": bound, "tolerance": tolerance}
    settings = Settings.checked(sigma, n, n0, failure_prob, parse_radii(",".join(radii or ())), seed, **method)
    if plot is not None:
        _check_image_format(plot)
    trainer = _trainer(accelerator=accelerator, devices=devices, num_nodes=num_nodes, precision=precision)
    result = smoothing.certify(
        *(load_factory(model), load_factory(data), sigma, n, n0, failure_prob, settings.radii, batch_size, seed, out),
        trainer=trainer,
        inputs=_selector(inputs),
        target=_selector(target),
        outputs=outputs,
        **method,
    )
    if trainer.is_global_zero:
        runs = result if isinstance(result, dict) else {model: result}
        first = next(iter(runs.values()))
        under = f"at sigma {sigma:g}" if noise is None else f"under {noise}, by edits"
        title = f"Certified {'accuracy' if first.labelled else 'share'} of {len(first)} examples {under}"
        print_table(smoothing.summarize(runs), title)
        if plot is not None:
            smoothing.plot_certificates(runs, plot)


def _selector(text: str | None) -> int | str | None:
    return int(text) if text is not None and text.isdecimal() else text


def _check_image_format(plot: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise SetupError(f"--plot {plot} names no image format. End it in .png, .svg or .pdf.")


def _trainer(**options: Any) -> Any:
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    from lightning_dfdl._launching import launched_processes, plain_trainer

    given = {key: value for key, value in options.items() if value is not None}
    try:
        return plain_trainer(**{"devices": 1, **(launched_processes(given["accelerator"]) or {}), **given})
    except (MisconfigurationException, ValueError, TypeError) as error:
        flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in given.items())
        raise SetupError(f"Cannot use {flags}: {error} Try --accelerator cpu --devices 1.") from error
