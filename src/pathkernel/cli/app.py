"""The commands and their options. Each imports its work when it runs, so that ``--help`` does not wait for torch."""

import atexit
import functools
import gc
import inspect
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pathkernel.cli.options import Score, Training
from pathkernel.cli.terminal import printable
from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.style import COLUMN_TYPES, DateOrder, Decimal, Style, Task, parse_types

app = typer.Typer(
    help="Find wrong labels, train a model, and see which training examples made its predictions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

YOUNG_OBJECTS = 200_000  # at the default of 700, importing and reading spend a third of their time collecting
FILES = "A CSV, TSV, xlsx, Parquet or JSON file"
READING = "Only where the file is ambiguous"

Data = Annotated[Path, Argument(help=f"{FILES}, or a folder of images or texts with one subfolder for each class.")]
New = Annotated[Path, Argument(help=f"{FILES} with the training data's columns; or an image, or a folder of them.")]
Fitted = Annotated[Path, Argument(help="A folder that `pathkernel fit` wrote.")]
Out = Annotated[Path, Option(help="A new or empty folder for the results.")]
Target = Annotated[str | None, Option(help="The column that holds the labels. Not needed for a folder.")]
TaskOption = Annotated[Task | None, Option(help="By default, inferred from the labels.")]
Ignore = Annotated[list[str] | None, Option(metavar="COLUMN", help="A column not to learn from. Can be repeated.")]
Keep = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="A column to learn from, although it looks like an identifier.")
]
Encoder = Annotated[
    str | None,
    Option(metavar="NAME", help="A pretrained text or image model, on the hub or in a folder. Needs Transformers."),
]
DecimalOption = Annotated[Decimal | None, Option(help="The mark before decimals.", rich_help_panel=READING)]
Dates = Annotated[DateOrder | None, Option(help="How to read 01/02/2024.", rich_help_panel=READING)]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Such as utf-8 or cp1252.", rich_help_panel=READING)]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The workbook's sheet to read.", rich_help_panel=READING)]
Types = Annotated[
    list[str] | None,
    Option(
        "--type",
        metavar="COLUMN=TYPE",
        help=f"A column's type: {', '.join(COLUMN_TYPES)}. Can be repeated.",
        rich_help_panel=READING,
    ),
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The same seed gives the same results.")]
UnusedSeed = Annotated[int, Option(help="Taken by every command. This one always gives the same results.")]
Device = Annotated[str | None, Option(metavar="NAME", help="By default cuda if there is one, or else cpu.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def training_options(
    *,
    target: Target = None,
    task: TaskOption = None,
    ignore: Ignore = None,
    keep: Keep = None,
    encoder: Encoder = None,
    seed: Seed = 0,
) -> Training:
    return Training(target, task, ignore or [], keep or [], encoder, seed)


def reading_options(
    *,
    decimal: DecimalOption = None,
    dates: Dates = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    types: Types = None,
) -> Style:
    return Style(decimal, dates, encoding, sheet, parse_types(types or []))


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads options from a signature. This puts the shared ones in place of ``training`` and ``style``."""
    builders: dict[str, Callable[..., Any]] = {"training": training_options, "style": reading_options}
    options = {name: inspect.signature(build).parameters for name, build in builders.items()}

    def run(**given: Any) -> None:
        for name, build in builders.items():
            given[name] = build(**{option: given.pop(option) for option in options[name]})
        command(**given)

    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        parameters += options[name].values() if name in options else [parameter]
    functools.update_wrapper(run, command)
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


@app.command()
@with_shared_options
def audit(
    data: Data,
    *,
    out: Out,
    training: Training,
    style: Style,
    test: Annotated[Path | None, Option(help="Test data, to check for copies of the training examples.")] = None,
    json: Json = False,
) -> None:
    """Find wrong labels, duplicates, outliers and leaks. Writes audit.csv and report.html."""
    from pathkernel.cli.audit import audit

    audit(data, out, training, style, test=test).show(json=json)


@app.command()
@with_shared_options
def apply(
    data: Data,
    decisions: Annotated[
        Path, Argument(help="A CSV with row,decision,label, where a decision is keep, relabel or drop.")
    ],
    *,
    out: Annotated[Path, Option(help="A new file or folder for the corrected copy.")],
    new_labels: Annotated[bool, Option("--new-labels", help="Allow classes that the data does not have yet.")] = False,
    measure: Annotated[bool, Option(help="Train with and without the corrections, to show what they gain.")] = True,
    training: Training,
    style: Style,
    json: Json = False,
) -> None:
    """Write a copy of your data with the decisions from an audit's page carried out, and nothing else changed."""
    from pathkernel.cli.apply import apply

    apply(data, decisions, out, training, style, new_labels=new_labels, measure=measure).show(json=json)


@app.command()
@with_shared_options
def fit(
    data: Data,
    *,
    out: Out,
    training: Training,
    style: Style,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Whom a row is about, if new rows will be about others.")
    ] = None,
    time: Annotated[str | None, Option(metavar="COLUMN", help="Measure on the rows that are latest by this.")] = None,
    weight: Annotated[str | None, Option(metavar="COLUMN", help="How much each row counts.")] = None,
    balance: Annotated[bool, Option("--balance", help="Make each class count alike, however rare.")] = False,
    json: Json = False,
) -> None:
    """Train and record a model, and say how well it does on held-out rows."""
    from pathkernel.cli.fit import fit

    fit(data, out, training, style, group=group, time=time, weight=weight, balance=balance).show(json=json)


@app.command()
def predict(
    folder: Fitted,
    new: New,
    *,
    out: Annotated[Path | None, Option(help="A new CSV file. Without it, the predictions are printed.")] = None,
    decimal: DecimalOption = None,
    dates: Dates = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    seed: UnusedSeed = 0,
    json: Json = False,
) -> None:
    """Predict new rows with uncertainty, and mark those unlike the training data."""
    from pathkernel.cli.predict import predict

    predict(folder, new, out, Style(decimal, dates, encoding, sheet)).show(json=json)


@app.command()
def explain(
    folder: Fitted,
    new: New,
    *,
    out: Annotated[
        Path | None, Option(help="A new or empty folder for report.html.", show_default="pathkernel-explain")
    ] = None,
    rows: Annotated[
        str | None, Option(metavar="2,7,10-12", help="The rows to explain, as a spreadsheet numbers them.")
    ] = None,
    top: Annotated[int, Option(min=1, max=50, help="How many training rows to list.")] = 5,
    decimal: DecimalOption = None,
    dates: Dates = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    seed: UnusedSeed = 0,
    json: Json = False,
) -> None:
    """Show which training rows are the reasons for each prediction, checked by really training without them."""
    from pathkernel.cli.explain import explain

    explain(folder, new, out, Style(decimal, dates, encoding, sheet), rows=rows, top=top).show(json=json)


@app.command()
def index(
    model: Annotated[
        str, Argument(help="A Hugging Face classifier or language model: its folder, a Trainer's, or its name.")
    ],
    data: Annotated[Path, Argument(help=f"The texts or chats that it was trained on. {FILES}, or a .txt file.")],
    *,
    out: Annotated[Path, Option(help="A new or empty folder. A build that was stopped there goes on.")],
    text: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="The column of texts or chats. Twice for pairs of texts.")
    ] = None,
    target: Annotated[str | None, Option(metavar="COLUMN", help="The column of labels or completions.")] = None,
    base: Annotated[
        str | None, Option(metavar="NAME", help="Without checkpoints, the pretrained model that was fine-tuned.")
    ] = None,
    tokenizer: Annotated[str | None, Option(metavar="NAME", help="By default, the one beside the model.")] = None,
    max_length: Annotated[int | None, Option(min=2, help="The tokens at which training cut the texts.")] = None,
    device: Device = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="The budget to work in, such as 2GB.")] = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    seed: UnusedSeed = 0,
    json: Json = False,
) -> None:
    """Index the training texts of a Hugging Face model, so that `ask` can answer at once."""
    from pathkernel.cli.index import IndexOptions, index

    options = IndexOptions(text or [], target, base, tokenizer, max_length, device, memory)
    index(model, data, out, options, Style(encoding=encoding, sheet=sheet)).show(json=json)


@app.command()
def ask(
    folder: Annotated[Path, Argument(help="A folder that `pathkernel index` wrote.")],
    text: Annotated[str | None, Argument(help="Without it, each line that you type or pipe in is asked.")] = None,
    *,
    answer: Annotated[str | None, Option(help="The label or the answer to trace. By default, the model's.")] = None,
    by: Annotated[
        Score | None, Option(help="By default, effects for a classifier and similar for a language model.")
    ] = None,
    top: Annotated[int, Option(min=1, max=50, help="How many training texts to list.")] = 5,
    report: Annotated[Path | None, Option(help="A new HTML file that shades the words that count.")] = None,
    model: Annotated[str | None, Option(metavar="FOLDER", help="Where the model is, if it has moved.")] = None,
    device: Device = None,
    seed: UnusedSeed = 0,
    json: Json = False,
) -> None:
    """Show the training texts behind what an indexed model does with a text."""
    from pathkernel.cli.ask import AskOptions, ask

    ask(folder, text, AskOptions(answer, by, top, report, model, device, json))


@app.command()
def info(
    folder: Annotated[Path, Argument(help="A folder that `pathkernel fit` or `pathkernel.record` wrote.")],
    *,
    seed: UnusedSeed = 0,
    json: Json = False,
) -> None:
    """Describe a fitted model or any recorded run."""
    from pathkernel.cli.info import info

    info(folder).show(json=json)


@app.command()
def demo(
    *,
    out: Annotated[Path, Option(help="Where to write. A number is added if it is taken.")] = Path("pathkernel-demo"),
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Train a small CNN on digits with some wrong labels, explain its predictions, and find those labels."""
    from pathkernel.cli.demo import demo

    demo(out, seed).show(json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 on success, 1 for input that cannot be used, and 2 for wrong options."""
    gc.set_threshold(YOUNG_OBJECTS)
    atexit.register(gc.freeze)  # or exiting takes half a second to collect the libraries
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="pathkernel")
    except (PathKernelError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
