"""The steps that every job shares: start Spark, load the input, and write the manifest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from cfspark import __version__
from cfspark.commands.inputs import (
    AuxiliaryInput,
    Inputs,
    check_inputs,
    is_small_input,
    read_inputs,
)
from cfspark.commands.scratch import open_scratch_directory
from cfspark.common.best_effort import print_warning, warn_on_failure
from cfspark.common.errors import GateFailedError, InputError
from cfspark.common.progress import Progress
from cfspark.common.redaction import redact_secrets, redact_settings
from cfspark.common.timestamps import DAY, format_timestamp, parse_duration, parse_timestamp
from cfspark.config import Config
from cfspark.data.interactions import Interactions
from cfspark.distributed.backend import describe_jobs
from cfspark.distributed.lineage import open_cache_scope
from cfspark.distributed.session import is_application_master, start_session
from cfspark.distributed.sizing import limit_scan_partitions
from cfspark.distributed.top_k import TopKSpec
from cfspark.distributed.values import Distributed, Partitioned
from cfspark.ingest.inspection import SourceListing
from cfspark.kernels.csr import CsrBlock
from cfspark.models.fitting import ModelSet
from cfspark.report.page import MAX_TREND_RUNS, REPORT, ReportData, render_report
from cfspark.report.samples import Titles, collect_samples
from cfspark.storage.directory import (
    MANIFEST,
    RUNNING,
    Directory,
    create_run_directory,
    resolve_directory,
)
from cfspark.storage.gates import compute_data_age
from cfspark.storage.manifest import InputRowCounts, Manifest
from cfspark.storage.model_store import StoredModels
from cfspark.storage.pointer import read_latest
from cfspark.storage.publishing import read_earlier_manifests
from cfspark.storage.table_writer import write_dataframe

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# Tomorrow's date, in any time zone, is a valid --as-of.
_MAX_AS_OF_LEAD_DAYS = 2
_MAX_CONCURRENT_RUNS = 10


@dataclass
class Job:
    config: Config
    as_of: int | None
    auxiliary_inputs: dict[str, AuxiliaryInput]
    spark: SparkSession
    root: Directory
    directory: Directory
    progress: Progress
    manifest: Manifest
    listings: dict[str, SourceListing]
    report_data: ReportData = field(default_factory=ReportData)
    titles: Titles = field(default_factory=dict)
    is_published: bool = False

    def load_inputs(self, stored: StoredModels | None = None) -> Inputs:
        """Read every source, write the rejected rows, and record the input in the manifest."""
        inputs = read_inputs(
            self.spark,
            self.config,
            self.as_of,
            self.auxiliary_inputs,
            self.progress,
            stored,
            self.listings,
        )
        self.titles = inputs.titles
        if rejects := [rows.rejects for rows in inputs.rows.values() if rows.rejects is not None]:
            with describe_jobs(self.spark, "Write rejects"):
                union = reduce(lambda left, right: left.union(right), rejects)
                write_dataframe(self.directory / "rejects", union)
        self._record_inputs(inputs)
        if (age := compute_data_age(self.manifest)) is not None:
            self.progress.print_message(
                f"The newest row is from {self.manifest.newest}, {age / DAY:,.1f} days old."
            )
        return inputs

    def build_interactions(self, inputs: Inputs) -> Interactions:
        """Merge the input's events, and account for each of its rows in the manifest."""
        with self.progress.time_step("Pack"):
            events = inputs.event_tables["input"]
            data = Interactions.from_events(events, self.config.input, self.as_of)
            inputs.event_tables["input"] = data.remove_outlier_users(events)
        self.progress.add_note(*data.notes)
        user_degrees, item_degrees = data.degrees["seen"]
        self.report_data.user_degrees, self.report_data.item_degrees = user_degrees, item_degrees
        source_counts = inputs.rows["input"].counts
        seen_count, used_count = data.count_entries("seen"), data.count_entries("used")
        rows = self.manifest.rows = InputRowCounts(
            read=source_counts.read,
            used=used_count,
            merged=source_counts.kept - seen_count,
            filtered=source_counts.filtered + seen_count - used_count,
            rejected=source_counts.rejected,
            reasons=source_counts.reasons | data.excluded_counts,
            liked=data.count_entries("liked"),
            users=user_degrees.active_count,
            items=item_degrees.active_count,
        )
        self.progress.print_message(
            f"{rows.read:,} rows: {rows.used:,} interactions of {rows.users:,} users "
            f"and {rows.items:,} items."
        )
        _check_interactions(data, self.config, inputs.rows["input"].name)
        return data

    def collect_samples(
        self,
        model_set: ModelSet,
        lists: Mapping[str, Partitioned[CsrBlock]],
        spec: TopKSpec,
        ground_truth: Partitioned[CsrBlock] | None = None,
        materialized: Sequence[Distributed[Any]] = (),
    ) -> None:
        """Collect the report's samples. The persisted values in `materialized` share that job."""
        self.report_data.models = model_set.models
        self.report_data.samples = collect_samples(
            model_set, lists, spec, self.titles, ground_truth, materialized
        )

    def write_manifest(self) -> None:
        """Write the report and then the manifest, which marks the run as complete."""
        if not (self.directory / RUNNING).is_present():
            raise RuntimeError(f"{self.directory} was pruned or removed while its job was running.")
        self.manifest.finished = _format_current_time()
        self.manifest.times, self.manifest.notes = self.progress.seconds, self.progress.notes
        earlier = read_earlier_manifests(self.root, self.directory, MAX_TREND_RUNS)
        self.directory.write_text(REPORT, render_report(self.manifest, self.report_data, earlier))
        self.progress.print_message(f"The report is {self.directory / REPORT}")
        self.directory.remove_file(RUNNING)
        self.directory.write_json(MANIFEST, self.manifest.to_dict())

    def _record_inputs(self, inputs: Inputs) -> None:
        manifest, input_rows, window = self.manifest, inputs.rows["input"], self.config.input.window
        manifest.inputs = {
            name: rows.name for name, rows in inputs.rows.items() if name != "previous"
        }
        manifest.match_rates = inputs.match_rates
        if input_rows.pruned:
            manifest.pruned = input_rows.pruned
        manifest.oldest = format_timestamp(input_rows.oldest)
        manifest.newest = format_timestamp(input_rows.newest)
        window_end = input_rows.newest if self.as_of is None else self.as_of
        window_start = window_end - parse_duration(window) if window and window_end else None
        manifest.window_start = format_timestamp(window_start)
        manifest.days = {
            str(format_timestamp(day * DAY))[:10]: count for day, count in input_rows.days.items()
        }


@contextmanager
def start_job(
    name: str, config: Config, as_of: int | None, auxiliary_inputs: Mapping[str, AuxiliaryInput]
) -> Iterator[Job]:
    """If the job fails before its manifest is written, its run directory is removed.

    A failure after `LATEST` has moved to the job's run is only a warning.
    """
    if is_application_master():
        # YARN fails an application with no context after 100 s, and listing files can take longer.
        start_session(config.spark)
    _check_as_of(as_of)
    listings = check_inputs(config, auxiliary_inputs, as_of)
    progress, root, settings = Progress(), resolve_directory(config.output.path), config.to_dict()
    run = create_run_directory(root)
    manifest = Manifest(
        id=run.name,
        job=name,
        cfspark=__version__,
        started=_format_current_time(),
        as_of=format_timestamp(as_of),
        settings=redact_settings(settings),
        # Assigned, so that every job's manifest has these keys.
        outcome=None,
        best=None,
        served=None,
        headline=None,
    )
    job = None
    try:
        run.write_text(RUNNING, "")
        with progress.time_step("Start Spark"):
            spark = start_session(config.spark, is_small_input(listings))
        limit_scan_partitions(spark)
        if is_application_master():
            manifest.application = spark.sparkContext.applicationId
            _stop_if_held(root, run, manifest)
        progress.step_context = partial(describe_jobs, spark)
        with open_scratch_directory(spark, run), open_cache_scope(), describe_jobs(spark, name):
            job = Job(
                config,
                as_of,
                dict(auxiliary_inputs),
                spark,
                root,
                run,
                progress,
                manifest,
                listings,
            )
            yield job
    except BaseException as error:
        if job and _has_moved_latest(job):
            with warn_on_failure("finish after publishing"):
                raise
            return
        message = redact_secrets(str(error), settings)
        if message != str(error):
            raise (InputError if isinstance(error, InputError) else RuntimeError)(message) from None
        raise
    finally:
        with warn_on_failure(f"clean up {run}"):
            if not (run / MANIFEST).is_present():
                run.remove_directory()


def _stop_if_held(root: Directory, run: Directory, manifest: Manifest) -> None:
    """YARN takes exit code 3 for a failure and starts another attempt, which need not compute."""
    for earlier in read_earlier_manifests(root, run, _MAX_CONCURRENT_RUNS):
        if earlier.application == manifest.application and earlier.outcome == "held":
            print_warning(f"Run {earlier.id}, from this application's earlier attempt, was held.")
            raise GateFailedError


def _check_as_of(as_of: int | None) -> None:
    now = _format_current_time()
    if as_of is not None and as_of > parse_timestamp(now) + _MAX_AS_OF_LEAD_DAYS * DAY:
        raise InputError(
            f"--as-of {format_timestamp(as_of)} is more than {_MAX_AS_OF_LEAD_DAYS} days in the "
            f"future; the time is now {now}. Correct it, or omit it to use all rows."
        )


def _check_interactions(data: Interactions, config: Config, input_name: str) -> None:
    if not data.count_entries("used"):
        message = "input.min_user_items and input.min_item_users leave no rows."
        if config.input.max_user_items:
            message += " With input.max_user_items, users above it are excluded too."
        raise InputError(message)
    needs_positives = not all(model.predicts_ratings for model in config.models.values())
    if needs_positives and not data.count_entries("liked"):
        has_ratings = "rating" in data.fields
        cause = "no rating reaches input.liked_from" if has_ratings else "no weight is above 0"
        raise InputError(f"{input_name} has no positive interaction: {cause}.")


def _has_moved_latest(job: Job) -> bool:
    """`LATEST` is read too, since a signal can arrive before `job.is_published` is set."""
    with suppress(OSError, InputError):
        return job.is_published or read_latest(job.root) == job.directory.name
    return False


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
