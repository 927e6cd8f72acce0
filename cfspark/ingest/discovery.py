"""Lists the data files of a path, and detects the format of each from its first bytes."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from pyarrow import fs

from cfspark.common.errors import InputError
from cfspark.common.filesystem import resolve_filesystem, resolve_uri
from cfspark.common.redaction import redact_location

MAX_LINE_LENGTH = 1 << 20
PARQUET_MAGIC = b"PAR1"
_HEAD_BYTES = 1 << 15
_IGNORED_NAME = re.compile(
    r"[._~][^=]*|(readme|licen[cs]e)(\..*)?|.*\.(md|crc)|thumbs\.db|desktop\.ini", re.IGNORECASE
)
_FORMAT_SIGNATURES = {
    PARQUET_MAGIC: "parquet",
    rb"ORC[\x00-\x08\x0a-\x1f\x80-\xff]": "orc",
    rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"': "json",
}
_CONVERT = "Convert it to parquet, CSV or JSON Lines"
_UNSUPPORTED_SIGNATURES = {
    rb"PK\x03\x04": "is a zip file or a workbook. Extract it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "is a workbook. Save it as CSV",
    rb"\x1f\x8b": "is compressed with gzip. Rename it so that its name ends in .gz",
    rb"BZh\d1AY&SY": "is compressed with bzip2. Rename it so that its name ends in .bz2",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd. Rename it so that its name ends in .zst",
    rb"\x04\x22\x4d\x18": "is compressed with LZ4. Rename it so that its name ends in .lz4",
    rb"\xfd7zXZ\x00": "is compressed with xz. Decompress it, or compress it with gzip or bzip2",
    rb"7z\xbc\xaf\x27\x1c": "is a 7z archive. Extract it",
    rb"Rar!\x1a\x07": "is a RAR archive. Extract it",
    rb"(?s).{257}ustar[\x00 ]": "is a tar archive. Extract it",
    rb"ARROW1|FEA1": f"is a Feather (Arrow) file. {_CONVERT}",
    rb"Obj\x01": 'is an Avro file. Set format = "avro", with the spark-avro package',
    rb"SEQ[\x04-\x06]": f"is a Hadoop SequenceFile. {_CONVERT}",
    rb"SQLite format 3\x00": 'is an SQLite database. Set format = "jdbc", or export a table as CSV',
    rb"\x89HDF": f"is an HDF5 file. {_CONVERT}",
    rb"\x93NUMPY": f"is a NumPy file. {_CONVERT}",
    rb"\x80[\x02-\x05]": f"is a Python pickle. {_CONVERT}",
    rb"%PDF-": f"is a PDF document. {_CONVERT}",
    rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html)": f"is an XML or HTML document. {_CONVERT}",
    # Spark would read only the first of several such objects.
    rb'(\xef\xbb\xbf)?\s*\{(\s*"[^"\n]*"\s*:\s*\[)?[ \t]*\r?\n': (
        "is a JSON object on several lines. Save it as JSON Lines, with one event on each line"
    ),
}

# The metadata of table formats whose data files still contain deleted and overwritten rows.
_TABLE_METADATA = re.compile(
    r"(?P<root>.*?)/(?:(?P<delta>_delta_log)|(?P<hudi>\.hoodie)"
    r"|(?P<iceberg>metadata/[^/]*\.metadata\.json(?:\.gz)?))"
)


class FileHead(NamedTuple):
    data: bytes
    """The first bytes of a file, decompressed."""
    is_complete: bool


@dataclass(frozen=True)
class SourceFile:
    name: str
    """The name to show in messages."""
    uri: str
    filesystem: fs.FileSystem
    path: str
    base_uri: str
    """The directory below which partition directories, such as date=2024-01-01, begin."""
    size: int

    @property
    def partition_values(self) -> dict[str, str]:
        """The value of each column that its partition directories define, still escaped."""
        return dict(re.findall(r"/([^/=]+)=([^/]*)(?=/)", self.uri.removeprefix(self.base_uri)))

    @property
    def partition_columns(self) -> tuple[str, ...]:
        return tuple(self.partition_values)

    def read_head(self, stops_at_parquet: bool = True) -> FileHead:
        """With `stops_at_parquet`, only the magic number of a parquet file is read."""
        try:
            with self.filesystem.open_input_stream(self.path) as stream:
                data = stream.read(len(PARQUET_MAGIC))
                if stops_at_parquet and data == PARQUET_MAGIC:
                    return FileHead(data, is_complete=False)
                data += stream.read(_HEAD_BYTES - len(data))
                if data.count(b"\n") < 20:
                    data += stream.read(MAX_LINE_LENGTH)
                return FileHead(data, is_complete=not stream.read(1))
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error}") from None

    def detect_format(self, head: bytes) -> str:
        for signature, problem in _UNSUPPORTED_SIGNATURES.items():
            if re.match(signature, head):
                raise InputError(f"{self.name} {problem}.")
        return next(
            (name for signature, name in _FORMAT_SIGNATURES.items() if re.match(signature, head)),
            "text",
        )


def list_files(path: str, key: str) -> list[SourceFile]:
    """The data files of a file, directory or glob, sorted by path."""
    system, filesystem_path = resolve_filesystem(path)
    uri_prefix = resolve_uri(path).removesuffix(filesystem_path)
    label = redact_location(path).rstrip("/")
    path_info = system.get_file_info(filesystem_path)
    file_type = path_info.type
    if file_type == fs.FileType.File:
        directory, _, name = filesystem_path.rpartition("/")
        if name.startswith(("_", ".")):
            raise InputError(
                f'Spark skips files whose names begin with "{name[0]}". Rename {label}.'
            )
        _check_not_table_files(
            [filesystem_path], _list_ancestor_metadata(system, directory), uri_prefix, key
        )
        uri, base_uri = uri_prefix + filesystem_path, uri_prefix + directory
        return [SourceFile(label, uri, system, filesystem_path, base_uri, path_info.size)]
    parts = filesystem_path.split("/")
    literal_count = len(parts)
    if file_type == fs.FileType.NotFound:
        literal_count = next(
            (index for index, part in enumerate(parts) if re.search(r"[*?[{]", part)), 0
        )
        if not literal_count:
            raise InputError(f"{label} does not exist. Check {key}.path.")
    directory, pattern = "/".join(parts[:literal_count]), parts[literal_count:]
    label_parts = label.split("/")[: -len(pattern) or None]
    _check_not_table_files(
        [f"{directory}/"], _list_ancestor_metadata(system, directory), uri_prefix, key
    )
    files = []
    infos = list(_list_candidates(system, directory, pattern))
    for info in infos:
        relative_parts = info.path[len(directory) + 1 :].split("/")
        if (
            info.is_file
            and _matches_glob(relative_parts, pattern)
            and not any(map(_IGNORED_NAME.fullmatch, relative_parts))
        ):
            name = "/".join(label_parts + relative_parts)
            uri, base_uri = uri_prefix + info.path, uri_prefix + directory
            files.append(SourceFile(name, uri, system, info.path, base_uri, info.size))
    _check_not_table_files([file.path for file in files], infos, uri_prefix, key)
    if not files:
        raise InputError(f"{label} {'matches' if pattern else 'contains'} no data file.")
    return sorted(files, key=lambda file: file.path)


def _list_candidates(
    system: fs.FileSystem, directory: str, pattern: list[str]
) -> Iterator[fs.FileInfo]:
    """The entries under `directory` that could match the glob `pattern` or be table metadata."""
    is_recursive = not pattern or pattern[0] == "**"
    infos = system.get_file_info(fs.FileSelector(directory, True, is_recursive))
    yield from infos
    for info in () if is_recursive else infos:
        if info.type != fs.FileType.Directory:
            continue
        name = info.base_name
        is_match = _matches_glob([name], pattern[:1]) and not _IGNORED_NAME.fullmatch(name)
        if is_match:
            yield from _list_candidates(system, info.path, pattern[1:])
        elif name == "metadata":
            yield from system.get_file_info(fs.FileSelector(info.path, True))


def _list_ancestor_metadata(system: fs.FileSystem, directory: str) -> list[fs.FileInfo]:
    """The entries that could be table metadata of `directory` or of any directory above it."""
    infos = []
    for ancestor in map(str, PurePosixPath(directory, "_").parents):
        if ancestor == ".":
            continue
        prefix = ancestor.rstrip("/")
        # A reader may lack permission for the directories above its input.
        with suppress(OSError):
            infos += system.get_file_info([f"{prefix}/_delta_log", f"{prefix}/.hoodie"])
            infos += system.get_file_info(fs.FileSelector(f"{prefix}/metadata", True))
    return [info for info in infos if info.type != fs.FileType.NotFound]


def _check_not_table_files(
    paths: list[str], infos: Iterable[fs.FileInfo], uri_prefix: str, key: str
) -> None:
    """Raise if any of `paths` is inside a table whose metadata is among `infos`."""
    matches = filter(None, (_TABLE_METADATA.fullmatch(info.path) for info in infos))
    table_formats = {match["root"]: str(match.lastgroup) for match in matches}
    for root, table_format in sorted(table_formats.items()):
        if any(path.startswith(f"{root}/") for path in paths):
            label = redact_location(re.sub("^file:/*$", "", uri_prefix) + root)
            raise InputError(
                f"{key}.path selects files of the {table_format.title()} table {label}, which may "
                f"contain deleted rows. Read it as a table: set {key}.path={label} and "
                f"{key}.format={table_format}, or set {key}.table. Select rows with {key}.where."
            )


def _matches_glob(parts: list[str], pattern: list[str]) -> bool:
    """Whether the glob `pattern` matches the path `parts` or one of its parent directories."""
    if not pattern or not parts:
        return not pattern
    first, *rest = pattern
    if first == "**":
        return _matches_glob(parts, rest) or _matches_glob(parts[1:], pattern)
    if braces := re.fullmatch(r"(.*)\{(.*?)\}(.*)", first):
        prefix, alternatives, suffix = braces.groups()
        return any(
            _matches_glob(parts, [prefix + alternative + suffix, *rest])
            for alternative in alternatives.split(",")
        )
    return fnmatchcase(parts[0], first) and _matches_glob(parts[1:], rest)
