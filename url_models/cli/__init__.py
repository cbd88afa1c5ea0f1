"""The `url-models` command. Its modules import torch only within a command, so that help and mistakes come at once."""

import sys
import warnings
from contextlib import redirect_stderr
from typing import Annotated, Any

import typer

from url_models.cli import classify, data, demo, evaluation, training
from url_models.errors import UserError, is_out_of_memory, printable
from url_models.progress import Forgiving, note

VERSION = "0.1.0"  # fastkernels has it too, but importing that would take torch

app = typer.Typer(
    help="Cross-domain few-shot classification with URL and MOKD.",
    no_args_is_help=True,
    rich_markup_mode=None,  # plain help comes sooner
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
    classify.review,
    classify.add,
    classify.remove,
    classify.score,
    classify.export,
    evaluation.report,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"url-models, of fastkernels {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Options that come before any command."""


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    note(f"Warning: {message}")


def _message(error: Exception) -> str | None:
    """Return the message for an error that a user can put right, and None for any other."""
    if isinstance(error, UserError):
        return " ".join([str(error), *getattr(error, "__notes__", [])])
    if isinstance(error, OSError):
        cause = f"{error.strerror}: {error.filename}" if error.strerror and error.filename else error
        return f"{cause}. Check the path, its permissions and the free space."
    if is_out_of_memory(error):
        return "Out of memory. Try a smaller --batch-size or --image-size, or fewer --episodes."
    return None


def main(arguments: list[str] | None = None) -> None:
    """A user's mistake ends in one message and a status of 1."""
    if "" not in sys.path:
        sys.path.append("")  # a method given as module:name may lie in the current folder
    # Other libraries write progress too, so the forgiving stream stands in for all.
    with warnings.catch_warnings(), redirect_stderr(Forgiving(sys.stderr)):
        warnings.showwarning = _show_warning
        warnings.filterwarnings(
            "ignore", "Image size .* exceeds limit"
        )  # Pillow's. Our lower one refuses these by name
        try:
            app(arguments, prog_name="url-models")
        except Exception as error:
            if (message := _message(error)) is None:
                raise
            sys.exit(printable(f"Error: {message}"))
