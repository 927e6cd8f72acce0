"""Time cfspark and its peers, one process at a time, for the table in docs/performance.md.

Run it in cfspark's environment, with the `bench` extra. The results, the chart and each process's
log go to a new directory under .bench/results. The exit code is 1 if a process fails, or if lists
that should agree do not.
"""

import argparse
import json
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from cases import CASES, Comparison
from implementations import CFSPARK, ITEM_KNN
from matplotlib.figure import Figure
from runner import create_runner, format_markdown_header, format_markdown_row
from synthetic_data import generate_dataset

# Libraries break ties differently, and a sparse dataset has many ties.
MIN_AGREEMENT = 0.8


def main() -> int:
    arguments = parse_arguments()
    runner = create_runner(arguments.data, peer_timeout=arguments.cap)
    directory, has_failed = runner.results_directory, False
    comparisons: list[Comparison] = []
    # Fill the kernel cache, which is the state of any machine after its first run.
    runner.time_command("Warm-up", [CFSPARK, "demo", "--output", directory / "demo"])
    runner.time_command("Warm-up", ITEM_KNN.build_command(generate_dataset("2m"), directory / "2m"))
    for name in arguments.only:
        try:
            comparisons += CASES[name](runner)
        except Exception:  # One failure must not discard hours of other results.
            traceback.print_exc()
            has_failed = True
        (directory / "speed.json").write_text(json.dumps(list(map(asdict, comparisons)), indent=2))
    print(format_table(comparisons))
    draw_chart(comparisons).savefig(directory / "speed.png", bbox_inches="tight", dpi=90)
    print(f"Saved in {directory}", file=sys.stderr)
    return has_failed or any(
        row.agreement is not None and row.agreement < MIN_AGREEMENT and not row.has_many_ties
        for row in comparisons
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=CASES, default=CASES, metavar="NAME", help=", ".join(CASES)
    )
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("CFSPARK_DATA", "data"),
        metavar="DIR",
        help="contains ml-1m/ratings.csv",
    )
    parser.add_argument(
        "--cap", type=float, default=5400, metavar="SECONDS", help="the timeout of a peer"
    )
    return parser.parse_args()


def format_table(comparisons: list[Comparison]) -> str:
    header = format_markdown_header(
        "Workload", "cfspark", "Reference", "Its time", "Its time / cfspark's", "Target", "Notes"
    )
    return "\n".join([header, *map(format_comparison, comparisons)])


def format_comparison(row: Comparison) -> str:
    if row.ratio >= (row.target_ratio or 0):
        status = "met"
    else:
        status = "inconclusive" if row.timed_out else "**missed**"
    agreement = "" if row.agreement is None else f"{row.agreement:.1%} of slots agree"
    return format_markdown_row(
        row.workload,
        f"{row.seconds:.2f} s",
        row.reference_name,
        f"{'over ' * row.timed_out}{row.reference_seconds:.2f} s",
        format_ratio(row),
        f"{row.target_ratio:g}: {status}" if row.target_ratio else "",
        "; ".join(filter(None, [agreement, row.note])),
    )


def format_ratio(row: Comparison) -> str:
    return f"{'over ' * row.timed_out}{row.ratio:.2f}"


def draw_chart(comparisons: list[Comparison]) -> Figure:
    """A bar for each comparison that has a target."""
    rows = [row for row in reversed(comparisons) if row.target_ratio]
    figure = Figure(figsize=(7, 1 + 0.3 * len(rows)))
    axes = figure.subplots()
    labels = [f"{row.workload.replace('`', '')} / {row.reference_name}" for row in rows]
    bars = axes.barh(labels, [row.ratio - 1 for row in rows], left=1, color="#56b4e9")
    axes.bar_label(bars, list(map(format_ratio, rows)), padding=4, fontsize=8)
    targets = [row.target_ratio for row in rows if row.target_ratio]
    axes.scatter(targets, labels, 120, "black", marker="|", label="target")
    axes.set(xscale="log", xlim=(0.1, 300), xlabel="reference time / cfspark time")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend()
    return figure


if __name__ == "__main__":
    sys.exit(main())
