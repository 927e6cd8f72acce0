"""A synthetic dataset in other file formats, and its user, item and pair tables."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, orc, parquet


def derive_file(name: str, source_path: Path) -> Path:
    """The file `name` of `INPUT_WRITERS` or `AUXILIARY_WRITERS`, written on first use."""
    path = source_path.with_suffix("") / name
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        temporary_path = path.with_name(f"temporary-{name}")
        (INPUT_WRITERS | AUXILIARY_WRITERS)[name](csv.read_csv(source_path), temporary_path)
        temporary_path.rename(path)
    return path


def _write_gzip(rows: pa.Table, path: Path) -> None:
    with pa.output_stream(path, compression="gzip") as file:
        csv.write_csv(rows, file)


def _write_double_colon(rows: pa.Table, path: Path) -> None:
    lines = pc.binary_join_element_wise(
        *(column.cast(pa.string()) for column in rows.columns), "::"
    )
    options = csv.WriteOptions(include_header=False, quoting_style="none")
    csv.write_csv(pa.table({"line": lines}), path, options)


def _write_spreadsheet(rows: pa.Table, path: Path) -> None:
    """Semicolons, quotes, decimal commas and day-first dates."""
    formatted_columns = {
        "rating": pc.replace_substring(rows["rating"].cast(pa.string()), ".", ","),
        "time": pc.strftime(_cast_timestamps(rows), "%d.%m.%Y %H:%M:%S"),
    }
    sheet = pa.table({name: formatted_columns.get(name, rows[name]) for name in rows.column_names})
    csv.write_csv(sheet, path, csv.WriteOptions(delimiter=";"))


def _write_daily_files(rows: pa.Table, path: Path) -> None:
    """A file for each day, with ISO times."""
    path.mkdir()
    rows = rows.set_column(3, "time", _cast_timestamps(rows))
    days = rows["time"].cast(pa.date32()).to_pandas()
    for day, row_indexes in days.groupby(days).indices.items():
        csv.write_csv(rows.take(row_indexes), path / f"{day}.csv")


def _write_json_lines(rows: pa.Table, path: Path) -> None:
    for batch in rows.to_batches():
        batch.to_pandas().to_json(path, orient="records", lines=True, mode="a")


def _cast_timestamps(rows: pa.Table) -> pa.ChunkedArray:
    return rows["time"].cast(pa.timestamp("s"))


def _write_entity_table(axis: str, rows: pa.Table, path: Path) -> None:
    ids = rows[axis].unique().to_numpy()
    table = {axis: ids, "category": np.char.add("kind-", (ids % 20).astype(str)), "stock": ids % 5}
    pd.DataFrame(table).to_csv(path, index=False)


def _write_pairs(rows: pa.Table, path: Path) -> None:
    """One pair for every ten rows. Most of the pairs are not in the dataset."""
    pairs = rows.select(["user", "item"]).to_pandas().sample(frac=0.1, random_state=0)
    pairs.assign(item=pairs.item.to_numpy()[::-1]).to_csv(path, index=False)


Writer = Callable[[pa.Table, Path], None]
INPUT_WRITERS: dict[str, Writer] = {
    "rows.parquet": parquet.write_table,
    "rows.orc": orc.write_table,
    "rows.csv.gz": _write_gzip,
    "ratings.dat": _write_double_colon,
    "spreadsheet.csv": _write_spreadsheet,
    "daily": _write_daily_files,
    "rows.jsonl": _write_json_lines,
}
AUXILIARY_WRITERS: dict[str, Writer] = {
    "items.csv": lambda rows, path: _write_entity_table("item", rows, path),
    "users.csv": lambda rows, path: _write_entity_table("user", rows, path),
    "pairs.csv": _write_pairs,
}
