"""The ``dfdl`` command."""

import typer

from lightning_dfdl.cli import audit, certify, fit, guard, recipes, report, rules
from lightning_dfdl.reporting.terminal import mistakes_as_messages

app = typer.Typer(
    help="Domain rules and certified robustness for PyTorch Lightning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})(recipes.run)
app.command()(recipes.recipes)
app.add_typer(rules.app, name="rules")
app.command()(fit.fit)
app.command()(audit.audit)
app.command()(report.report)
app.command()(guard.guard)
app.command()(certify.certify)


def main() -> None:
    """Run the command line."""
    with mistakes_as_messages():
        app()
