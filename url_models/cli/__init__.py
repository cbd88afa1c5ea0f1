"""The `url-models` command."""

import sys
import warnings
from typing import Any

import typer
from PIL import Image

from url_models.cli import classify, data, demo, evaluation, training
from url_models.errors import UserError
from url_models.progress import note

app = typer.Typer(
    help="Cross-domain few-shot classification with URL and MOKD.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    data.prepare,
    training.train,
    training.distill,
    evaluation.evaluate,
    evaluation.retrieve,
    classify.fit,
    classify.predict,
    evaluation.report,
):
    app.command()(command)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    note(f"Warning: {message}")


def main(arguments: list[str] | None = None) -> None:
    """A user's mistake ends in one message and a status of 1."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own, lower, limit refuses these by name
        try:
            app(arguments, prog_name="url-models")
        except UserError as error:
            sys.exit(f"Error: {error}")
        except OSError as error:
            cause = f"{error.strerror}: {error.filename}" if error.strerror and error.filename else error
            sys.exit(f"Error: {cause}. Check the path, its permissions and the free space.")
