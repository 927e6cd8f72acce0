"""`cfspark demo`: `cfspark run` on a generated sample of film ratings."""

from pathlib import Path

from cfspark.commands.run import run_pipeline
from cfspark.commands.show import show_entity
from cfspark.common.best_effort import warn_on_failure
from cfspark.common.errors import InputError
from cfspark.common.filesystem import resolve_local_uri
from cfspark.config import load_config
from cfspark.data.sample import write_sample
from cfspark.report.terminal import print_message
from cfspark.storage.directory import resolve_directory
from cfspark.storage.pointer import find_baseline, require_run


def run_demo(output_path: str) -> None:
    # The sample is written to the local disk, whatever Hadoop's default file system is.
    local_path = output_path.removeprefix("file:")
    output_uri = resolve_local_uri(local_path)
    served, _ = find_baseline(resolve_directory(output_uri), allow_damaged=True)
    if served and not served.manifest.inputs["input"].endswith("sample/ratings.csv"):
        raise InputError(
            f"{output_path} serves a run on other data. Set --output to another directory."
        )
    ratings_path, items_path = write_sample(Path(local_path, "sample").expanduser())
    paths = {"input": ratings_path, "items": items_path, "output": local_path}
    settings = {group: {"path": resolve_local_uri(str(path))} for group, path in paths.items()}
    run_directory = run_pipeline(load_config(None, [], settings))
    with warn_on_failure("print the sample lists"):
        print_message()
        show_entity(run_directory.uri, "user", "1", require_run(run_directory).manifest.served)
