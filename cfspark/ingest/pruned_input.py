"""The record of the part of a source that was not read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PrunedInput:
    """The rows that this describes are in no row count."""

    file_count: int = 0
    byte_count: int = 0
    """The number and total size of the files that were skipped."""
    filter: str | None = None
    """The Spark SQL condition that was pushed down to a table or database."""

    def format_note(self) -> str:
        if self.filter:
            return f"Pushed down the filter {self.filter}. Rows that fail it are not counted."
        noun = "file" if self.file_count == 1 else "files"
        return (
            f"Pruned {self.file_count:,} {noun} ({self.byte_count:,} bytes) by partition. "
            "Pruned rows are not counted."
        )
