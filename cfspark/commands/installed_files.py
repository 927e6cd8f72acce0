"""The installed files of cfspark and its dependencies, checked to be complete and relocatable."""

import csv
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cfspark.common.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Spark provides its Python package in each container.
_PROVIDED_DISTRIBUTIONS = {"pyspark"}
_BUILD_SUFFIXES = (".a", ".h", ".pxd", ".pyx")
_SHARED_LIBRARY = re.compile(r".*\.(so(\.\d+)*|dylib)")
# The libraries that every Linux system has.
_SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|util|gcc_s|stdc\+\+|z)\.so\..*")
_PORTABLE_WHEEL_TAG = re.compile(r"^Tag: .*-(manylinux|musllinux|macosx)", re.MULTILINE)


class _UnpackableError(Exception):
    """Why a distribution cannot be packed. The message follows the distribution's name."""


def list_installed_files() -> dict[str, Path]:
    """{name in the archive: path}. Raises `InputError` for a distribution that is not whole."""
    files: dict[str, Path] = {}
    problems = []
    for name in sorted(_find_distribution_names(Requirement("cfspark"), set())):
        try:
            files |= _list_cfspark_files() if name == "cfspark" else _list_dependency_files(name)
        except PackageNotFoundError:
            problems.append(f"{name} is not installed.")
        except _UnpackableError as error:
            problems.append(f"{name} {error}.")
    if problems:
        remedy = "Install cfspark with pip into a new virtual environment, and pack that."
        raise InputError("\n".join([f"Cannot pack {sys.prefix}:", *problems, remedy]))
    return files


def _find_distribution_names(requirement: Requirement, visited: set[tuple[str, str]]) -> set[str]:
    """`requirement` and its transitive dependencies. `visited` holds (name, extra) pairs."""
    name = canonicalize_name(requirement.name)
    if name in _PROVIDED_DISTRIBUTIONS:
        return set()
    try:
        dependencies = [Requirement(text) for text in distribution(name).requires or ()]
    except PackageNotFoundError:
        return {name}
    names: set[str] = {name}
    for extra in ("", *requirement.extras):
        if (name, extra) not in visited:
            visited.add((name, extra))
            for dependency in dependencies:
                if not dependency.marker or dependency.marker.evaluate({"extra": extra}):
                    names |= _find_distribution_names(dependency, visited)
    return names


def _list_cfspark_files() -> dict[str, Path]:
    """The running package, which may be an editable checkout, and its metadata."""
    if not PACKAGE_DIRECTORY.is_dir():
        raise _UnpackableError(f"is imported from {PACKAGE_DIRECTORY}, which is not a directory")
    installed = distribution("cfspark")
    files = {
        path.relative_to(PACKAGE_DIRECTORY.parent).as_posix(): path
        for path in sorted(PACKAGE_DIRECTORY.rglob("*"))
        if path.is_file()
    }
    for name in _read_record(installed):
        # An editable install also records the .pth file that points to the checkout.
        if name.startswith("cfspark/") or ".dist-info/" in name:
            files.setdefault(name, Path(str(installed.locate_file(name))))
    return _select_runtime_files(files)


def _list_dependency_files(name: str) -> dict[str, Path]:
    installed = distribution(name)
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        raise _UnpackableError("is an editable install, whose files are not recorded")
    files = {}
    for file_name in _read_record(installed):
        path = Path(str(installed.locate_file(file_name)))
        # The other files outside site-packages are scripts, headers and manuals.
        if not file_name.startswith(("../", "/")):
            files[file_name] = path
        elif _SHARED_LIBRARY.fullmatch(file_name):
            raise _UnpackableError(f"installs {path.resolve()}, which is outside site-packages")
    files = _select_runtime_files(files)
    _check_linked_libraries(installed, list(files.values()))
    return files


def _read_record(installed: Distribution) -> list[str]:
    """The recorded file names. From Python 3.12, `Distribution.files` omits the missing ones."""
    record = installed.read_text("RECORD")
    if not record:
        raise _UnpackableError("has no RECORD file, so its files are unknown")
    return [row[0] for row in csv.reader(record.splitlines()) if row]


def _select_runtime_files(files: dict[str, Path]) -> dict[str, Path]:
    selected = {name: path for name, path in files.items() if _is_runtime_file(name)}
    missing = {name for name, path in selected.items() if not path.is_file()}
    if required := sorted(name for name in missing if "__pycache__/" not in name):
        raise _UnpackableError(
            f"lacks {len(required)} of the files in its RECORD, such as {selected[required[0]]}"
        )
    return {name: path for name, path in selected.items() if name not in missing}


def _is_runtime_file(name: str) -> bool:
    path = PurePosixPath(name)
    if "tests" in path.parts[1:]:
        # In NumPy 2.2, `numpy.testing` imports a private module from a test directory.
        return path.name.startswith("_") and path.suffix == ".py"
    if "__pycache__" in path.parts:
        return name.endswith(f".{sys.implementation.cache_tag}.pyc")
    # direct_url.json holds a path or URL of the packing machine.
    return path.suffix not in _BUILD_SUFFIXES and path.name != "direct_url.json"


def _check_linked_libraries(installed: Distribution, paths: list[Path]) -> None:
    """A portable wheel bundles its libraries; a conda package or a local build may not."""
    is_conda = (installed.read_text("INSTALLER") or "").strip() == "conda"
    if not is_conda and _PORTABLE_WHEEL_TAG.search(installed.read_text("WHEEL") or ""):
        return
    libraries = [path for path in paths if _SHARED_LIBRARY.fullmatch(path.name)]
    if libraries and not shutil.which("ldd"):
        raise _UnpackableError("is not a portable wheel, and there is no ldd to list its libraries")
    bundled = {path.resolve() for path in libraries}
    for name, path in _list_linked_libraries(libraries):
        # A conda environment has its own, newer, copies of some system libraries.
        is_in_environment = path is not None and is_conda and path.is_relative_to(sys.prefix)
        if path not in bundled and (is_in_environment or not _SYSTEM_LIBRARY.fullmatch(name)):
            raise _UnpackableError(f"links to {path or name}, which is not one of its files")


def _list_linked_libraries(libraries: list[Path]) -> Iterator[tuple[str, Path | None]]:
    """The name of each library that `libraries` load, and its path if it was found."""
    if libraries:
        output = subprocess.run(["ldd", *libraries], capture_output=True, text=True).stdout
        for name, path in re.findall(
            r"^\s+(\S+) => (?:(/.*) \(0x|not found)", output, re.MULTILINE
        ):
            yield name, Path(path).resolve() if path else None
