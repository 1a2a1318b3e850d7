"""``dfdl report``."""

from pathlib import Path
from typing import Annotated

import typer

from lightning_dfdl.cli.options import refuse_overwriting
from lightning_dfdl.reporting.terminal import printable


def report(
    audit: Annotated[Path, typer.Argument(help="An audit from `dfdl audit --save`, or from Audit.save.")],
    before: Annotated[Path | None, typer.Option(help="An earlier model's audit, to show beside it.")] = None,
    certificates: Annotated[list[Path] | None, typer.Option(help="A certificate file. Repeatable.")] = None,
    study: Annotated[Path | None, typer.Option(help="The SQLite file of a search.")] = None,
    title: Annotated[str, typer.Option(help="The page's heading.")] = "Rule audit",
    min_adherence: Annotated[
        float | None, typer.Option(help="Give the verdict by this gate, as `dfdl audit` does.", min=0, max=1)
    ] = None,
    out: Annotated[Path, typer.Option(help="Where to write.")] = Path("report.html"),
) -> None:
    """Build the HTML report from saved results."""
    from lightning_dfdl.auditing import Audit

    refuse_overwriting([audit, before, study, *(certificates or ())], [out])
    subject, earlier, runs, trials = Audit.read(audit), None if before is None else Audit.read(before), None, None
    if certificates:
        from lightning_dfdl.smoothing import Certificates

        alike = len({path.stem for path in certificates}) < len(certificates)
        runs = {str(path) if alike else path.stem: Certificates.read(path) for path in certificates}
    if study is not None:
        from lightning_dfdl.tuning import read_trials

        trials = read_trials(study)
    subject.to_html(out, before=earlier, certificates=runs, search=trials, title=title, min_adherence=min_adherence)
    print(printable(f"Wrote {out}"))
