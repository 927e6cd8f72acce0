"""Command-line arguments and exit codes. Handlers import lazily, to keep start-up fast."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from cfspark import __version__
from cfspark.common.errors import GateFailedError, InputError

if TYPE_CHECKING:
    from cfspark.config import Config

app = typer.Typer(
    help="Collaborative filtering as a batch job on Apache Spark.",
    epilog="Exit codes: 0 success, 1 failure, 2 invalid input or settings, 3 a gate failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

InputOption = Annotated[
    str | None, Option("--input", metavar="PATH", help="A file, directory or glob.")
]
OutputOption = Annotated[
    str | None, Option("--output", metavar="DIR", help="The output directory.")
]
ConfigOption = Annotated[
    Path | None, Option("--config", "-c", metavar="FILE.toml", help="A settings file.")
]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override one setting. Repeatable.")
]
AsOfOption = Annotated[
    str | None, Option(metavar="TIME", help="Use only rows before this time (UTC).")
]
ForceOption = Annotated[bool, Option("--force", help="Publish even if a gate fails.")]
DirectoryArgument = Annotated[
    str, Argument(metavar="DIR", help="An output directory or a run directory.")
]
ModelOption = Annotated[str | None, Option(metavar="NAME", help="Show only this model.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]


@app.callback(invoke_without_command=True)
def handle_global_options(
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"cfspark {__version__}")
        raise typer.Exit


@app.command("demo")
def handle_demo(output_directory: OutputOption = None) -> None:
    """Run the pipeline on a generated sample dataset."""
    from cfspark.commands.demo import run_demo

    run_demo(output_directory or "cfspark-demo")


@app.command("run")
def handle_run(
    input_path: InputOption = None,
    output_directory: OutputOption = None,
    config_path: ConfigOption = None,
    assignments: SetOption = None,
    as_of: AsOfOption = None,
    force: ForceOption = False,
) -> None:
    """Evaluate the models, refit them on all rows, and publish recommendations."""
    from cfspark.commands.run import run_pipeline

    run_pipeline(
        _build_config(input_path, output_directory, config_path, assignments),
        _parse_as_of(as_of),
        force,
    )


@app.command("evaluate")
def handle_evaluate(
    input_path: InputOption = None,
    test: Annotated[
        str | None, Option(metavar="PATH", help="A test set, used instead of a split.")
    ] = None,
    lists: Annotated[
        list[str] | None, Option(metavar="PATH", help="External recommendations to evaluate.")
    ] = None,
    output_directory: OutputOption = None,
    config_path: ConfigOption = None,
    assignments: SetOption = None,
    as_of: AsOfOption = None,
) -> None:
    """Evaluate the models without publishing."""
    from cfspark.commands.evaluate import evaluate_models

    evaluate_models(
        _build_config(input_path, output_directory, config_path, assignments),
        _parse_as_of(as_of),
        test,
        lists or [],
    )


@app.command("tune")
def handle_tune(
    input_path: InputOption = None,
    output_directory: OutputOption = None,
    config_path: ConfigOption = None,
    assignments: SetOption = None,
    as_of: AsOfOption = None,
) -> None:
    """Search hyperparameters, and write the best to best.toml."""
    from cfspark.commands.tune import tune_models

    tune_models(
        _build_config(input_path, output_directory, config_path, assignments), _parse_as_of(as_of)
    )


@app.command("predict")
def handle_predict(
    pairs: Annotated[str, Option(metavar="PATH", help="The (user, item) pairs to predict.")],
    input_path: InputOption = None,
    output_directory: OutputOption = None,
    config_path: ConfigOption = None,
    assignments: SetOption = None,
    as_of: AsOfOption = None,
) -> None:
    """Predict a rating or a preference score for each pair in --pairs."""
    from cfspark.commands.predict import predict_pairs

    predict_pairs(
        _build_config(input_path, output_directory, config_path, assignments),
        _parse_as_of(as_of),
        pairs,
    )


@app.command("refresh")
def handle_refresh(
    input_path: InputOption = None,
    output_directory: OutputOption = None,
    config_path: ConfigOption = None,
    assignments: SetOption = None,
    as_of: AsOfOption = None,
    force: ForceOption = False,
) -> None:
    """Publish recommendations from the stored models and the current input."""
    from cfspark.commands.refresh import load_inherited_settings, refresh_recommendations

    _configure_storage(config_path, assignments)
    base_settings = load_inherited_settings(
        output_directory
        or _build_config(input_path, output_directory, config_path, assignments).output.path
    )
    refresh_recommendations(
        _build_config(input_path, output_directory, config_path, assignments, base_settings),
        _parse_as_of(as_of),
        force,
    )


@app.command("show")
def handle_show(
    directory: DirectoryArgument,
    user: Annotated[str | None, Option(metavar="ID", help="A user's id or name.")] = None,
    item: Annotated[str | None, Option(metavar="ID", help="An item's id or title.")] = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
    config_path: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Print a user's history and recommendations, or an item's neighbours."""
    from cfspark.commands.show import show_entity

    if (user is None) == (item is None):
        raise InputError("Pass exactly one of --user ID and --item ID.")
    _configure_storage(config_path, assignments)
    show_entity(directory, "item" if user is None else "user", user or item or "", model, as_json)


@app.command("explain")
def handle_explain(
    directory: DirectoryArgument,
    user: Annotated[str, Option(metavar="ID", help="A user's id or name.")],
    item: Annotated[str, Option(metavar="ID", help="An item's id or title.")],
    model: Annotated[str | None, Option(metavar="NAME", help="Default: the served model.")] = None,
    config_path: ConfigOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Explain why an item is, or is not, recommended to a user."""
    from cfspark.commands.explain import explain_recommendation

    _configure_storage(config_path, assignments)
    explain_recommendation(directory, user, item, model, config_path, assignments or [], as_json)


@app.command("runs")
def handle_runs(
    directory: DirectoryArgument,
    as_json: JsonOption = False,
    config_path: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """List the runs, with their state and headline metric."""
    from cfspark.commands.runs import list_runs

    _configure_storage(config_path, assignments)
    list_runs(directory, as_json)


@app.command("rollback")
def handle_rollback(
    directory: DirectoryArgument,
    run_id: Annotated[str | None, Argument(metavar="[RUN]")] = None,
    config_path: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Serve RUN, by default the previously served run."""
    from cfspark.commands.runs import roll_back_run

    _configure_storage(config_path, assignments)
    roll_back_run(directory, run_id)


@app.command("prune")
def handle_prune(
    output_directory: Annotated[str, Argument(metavar="DIR", help="An output directory.")],
    keep: Annotated[int, Option(metavar="N", min=1, help="The number of published runs to keep.")],
    config_path: ConfigOption = None,
    assignments: SetOption = None,
) -> None:
    """Keep the served run and the N - 1 served before it, and remove all older runs."""
    from cfspark.commands.runs import prune_runs

    _configure_storage(config_path, assignments)
    prune_runs(output_directory, keep)


@app.command("pack")
def handle_pack(archive: Annotated[Path, Argument(metavar="FILE.tar.gz")]) -> None:
    """Archive cfspark and its dependencies for a cluster's executors."""
    from cfspark.commands.pack import pack_environment

    pack_environment(archive)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit."""
    # A scheduler's timeout sends SIGTERM. Raising SystemExit lets the clean-up run.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(args=arguments, prog_name="cfspark")
    except GateFailedError:
        sys.exit(3)
    except InputError as error:
        _exit_with_error(str(error), 2)
    except Exception as error:
        if os.environ.get("CFSPARK_DEBUG"):
            raise
        _exit_with_error(
            f"{_summarize_error(error)}\nSet CFSPARK_DEBUG=1 to print the stack trace.", 1
        )


def _build_config(
    input_path: str | None,
    output_directory: str | None,
    config_path: Path | None,
    assignments: list[str] | None,
    base_settings: dict[str, Any] | None = None,
) -> "Config":
    """--input and --output override --set, which overrides -c, which overrides `base_settings`."""
    from cfspark.config import load_config

    overrides: dict[str, Any] = {"input": {"path": input_path, "table": None}} if input_path else {}
    overrides |= {"output": {"path": output_directory}} if output_directory else {}
    config = load_config(config_path, assignments or [], base_settings, overrides)
    _register_spark_settings(config.spark)
    return config


def _configure_storage(config_path: Path | None, assignments: list[str] | None) -> None:
    """Apply only the `[spark]` settings, which say how to reach a remote path."""
    spark_settings = {}
    if config_path or assignments:
        from cfspark.config import load_spark_settings

        spark_settings = load_spark_settings(config_path, assignments or [])
    _register_spark_settings(spark_settings)


def _register_spark_settings(spark_settings: dict[str, str]) -> None:
    from cfspark.common.hadoop import register_launcher

    def start_spark_jvm() -> None:
        from cfspark.distributed.session import start_jvm

        start_jvm(spark_settings)

    register_launcher(spark_settings, start_spark_jvm)


def _parse_as_of(text: str | None) -> int | None:
    from cfspark.common.timestamps import parse_timestamp

    return None if text is None else parse_timestamp(text)


def _summarize_error(error: Exception) -> str:
    """The message of `error`, without the stack traces that Spark embeds in it."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line[0].isspace()]
    return "\n".join(list(dict.fromkeys(lines))[:8]) or type(error).__name__


def _exit_with_error(message: str, exit_code: int) -> None:
    from cfspark.common.progress import escape_control_characters
    from cfspark.common.redaction import redact_secrets

    print(
        "cfspark:",
        "\n".join(map(escape_control_characters, redact_secrets(message).split("\n"))),
        file=sys.stderr,
    )
    sys.exit(exit_code)
