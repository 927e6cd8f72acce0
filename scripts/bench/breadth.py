"""Time every feature relative to a comparable one, for the table in docs/performance.md.

A family yields (feature, seconds), and its first feature is the reference for the rest. The
datasets have other distributions than those of speed.py, on which the kernels were tuned.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from file_formats import INPUT_WRITERS, derive_file
from implementations import CFSPARK, ITEM_KNN, CfsparkJob, Peer, create_single_model_job
from runner import Runner, create_runner, format_markdown_header, format_markdown_row
from synthetic_data import DATASETS, generate_dataset

from cfspark.models.similarity import MEASURES

FeatureTimes = Iterator[tuple[str, float]]
POPULAR = create_single_model_job("Popular", "popular")
MODEL_SETTINGS = {
    "item_knn": "kind=item_knn",
    "candidate": "kind=item_knn direction=candidate",
    "centred": "kind=item_knn similarity=pearson scoring=centred voters=20",
    "user_knn": "kind=user_knn",
    "rp3beta": "kind=rp3beta",
    "ease": "kind=ease",
    "als": "kind=als",
    "als_ratings": "kind=als feedback=explicit",
    "blend": "kind=blend weights.item_knn=1 weights.als=1",
    "popular": "kind=popular half_life=7d",
    "random": "kind=random",
}
BLEND_COMPONENTS = ("item_knn", "als")


def time_readers(runner: Runner, input_path: Path) -> FeatureTimes:
    """Reading and indexing each file format."""
    paths = {"CSV": input_path} | {name: derive_file(name, input_path) for name in INPUT_WRITERS}
    for name, path in paths.items():
        yield name, runner.run(POPULAR, path).sum_step_times("Read", "Index")


def time_measures(runner: Runner, input_path: Path) -> FeatureTimes:
    """ItemCF's fit. Each variant has its own run, since models on a small input share a step."""
    variants = {name: f"similarity={name}" for name in MEASURES} | {
        "damping": "damping=0.5",
        "use_weights": "use_weights=true",
        "half_life": "half_life=30d",
    }
    for name, setting in variants.items():
        job = ITEM_KNN.with_settings(
            f"models.one.{setting}", "recommend.k=1", "recommend.similar=0"
        )
        yield name, runner.run(job, input_path).sum_step_times("Fit")


def time_models(runner: Runner, input_path: Path) -> FeatureTimes:
    """The fit and all users' lists, in one run per model. The blend includes its components."""
    for name in MODEL_SETTINGS:
        settings = [
            f"models.{model}.{setting}"
            for model in ((*BLEND_COMPONENTS, name) if name == "blend" else (name,))
            for setting in MODEL_SETTINGS[model].split()
        ]
        serving = f"recommend.serve={name}", "recommend.others=false"
        job = CfsparkJob(name, (*settings, *serving, "evaluate.split=none"))
        yield name, runner.run(job, input_path).sum_step_times("Fit", "Recommend")


def time_rules(runner: Runner, input_path: Path) -> FeatureTimes:
    """Computing, writing and validating ItemCF's lists."""
    items, users, pairs = (
        derive_file(name, input_path) for name in ("items.csv", "users.csv", "pairs.csv")
    )
    variants = {
        "none": (),
        "available": (f"items.path={items}", "rules.available=stock > 0"),
        "sold_within": ("rules.sold_within=30d", "rules.blocked_items=[1, 2, 3]"),
        "blocked_pairs": (f"rules.blocked_pairs={pairs}",),
        "per_category": (f"items.path={items}", "rules.per_category=1"),
        "users": (f"rules.users={users}", f"users.path={users}", "recommend.fill_by=category"),
        "repeats": ("recommend.repeats=true",),
        "reasons": ("recommend.reasons=3",),
    }
    for name, settings in variants.items():
        result = runner.run(ITEM_KNN.with_settings(*settings), input_path)
        yield name, result.sum_step_times("Recommend", "Write", "Check")


def time_evaluation(runner: Runner, input_path: Path) -> FeatureTimes:
    """Splitting, fitting ItemCF and computing its metrics, which one model's step includes."""
    items, users = derive_file("items.csv", input_path), derive_file("users.csv", input_path)
    segments = 'items.segments=["category"]', 'users.segments=["category"]'
    variants = {
        **{split: (f"evaluate.split={split}",) for split in ("random", "time", "last")},
        "three k": ("evaluate.k=[5, 50]",),
        "segments": (f"items.path={items}", f"users.path={users}", *segments),
        "two folds": ("evaluate.folds=2",),
        "fake_profiles": ("evaluate.fake_profiles=0.01",),
    }
    job = replace(ITEM_KNN, subcommand=("evaluate",)).with_settings("evaluate.split=random")
    for name, settings in variants.items():
        steps = ["Split", "Validate"]
        if name == "fake_profiles":
            steps.append("Add fake profiles")
        yield name, runner.run(job.with_settings(*settings), input_path).sum_step_times(*steps)


def time_jobs(runner: Runner, input_path: Path) -> FeatureTimes:
    """The whole process, with ItemCF."""
    result = runner.run(ITEM_KNN, input_path)
    yield "run", result.seconds
    options = ITEM_KNN.build_options(input_path, runner.create_directory("submit"))
    submit = [CFSPARK.with_name("spark-submit"), "--driver-memory", "8g", "jobs/run.py", *options]
    yield "spark-submit", runner.time_command("spark-submit", list(map(str, submit))).seconds
    yield "Python API", runner.run(Peer("The Python API", "with_api"), input_path).seconds
    pairs_path = derive_file("pairs.csv", input_path)
    predict = replace(ITEM_KNN, subcommand=("predict", "--pairs", str(pairs_path)))
    yield "predict", runner.run(predict, input_path).seconds
    refresh = CfsparkJob("refresh", subcommand=("refresh",))
    command = refresh.build_command(input_path, result.output_directory)
    yield "refresh", runner.time_command("refresh", command).seconds
    tune = replace(ITEM_KNN, subcommand=("tune",))
    tune = tune.with_settings("evaluate.split=auto", "tune.trials=4")
    yield "tune, 4 trials", runner.run(tune, input_path).seconds


FAMILIES: dict[str, Callable[[Runner, Path], FeatureTimes]] = {
    "readers": time_readers,
    "measures": time_measures,
    "models": time_models,
    "rules": time_rules,
    "comparing": time_evaluation,
    "jobs": time_jobs,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--logs", nargs="+", choices=DATASETS, default=["songs-1m", "songs-20m"])
    parser.add_argument("--warm", action="store_true", help="the kernels are already compiled")
    arguments = parser.parse_args()
    for family in [] if arguments.warm else arguments.only:
        list(FAMILIES[family](create_runner(), generate_dataset("songs-1m")))
    runner = create_runner()
    print(format_markdown_header("Family", "Dataset", "Reference", "Other times, relative to it"))
    for family in arguments.only:
        for dataset in arguments.logs:
            times = FAMILIES[family](runner, generate_dataset(dataset))
            reference_name, reference_seconds = next(times)
            reference = f"{reference_name} {reference_seconds:.1f} s"
            ratios = [f"{name} {seconds / reference_seconds:.1f}" for name, seconds in times]
            row = format_markdown_row(family, f"`{dataset}`", reference, ", ".join(ratios))
            print(row, flush=True)


if __name__ == "__main__":
    main()
