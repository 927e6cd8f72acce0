"""`cfspark pack` writes an archive that runs alone, or refuses the environment."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import PackageNotFoundError, PathDistribution
from pathlib import Path

import numpy as np
import pytest

from cfspark.commands import installed_files
from tests.command import run_cli
from tests.kernels.test_code_cache import PROGRAM

DRIVER_PROGRAM = """
import importlib.metadata, jinja2, optuna, pandas, pyarrow.parquet, scipy.sparse.linalg
import cfspark.cli
assert importlib.metadata.distribution("cfspark").requires
assert jinja2.PackageLoader("cfspark.report").list_templates()
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A function that adds a distribution to an environment in which cfspark requires `first`."""
    site_directory = tmp_path / "site"

    def find_distribution(name):
        if not (site_directory / f"{name}-1.dist-info").exists():
            raise PackageNotFoundError(name)
        return PathDistribution(site_directory / f"{name}-1.dist-info")

    def install_distribution(name, files=(), requires=(), **metadata_files):
        requirements = "".join(f"Requires-Dist: {text}\n" for text in requires)
        metadata_files["METADATA"] = f"Name: {name}\nVersion: 1\n{requirements}"
        contents = dict.fromkeys(files, "")
        contents |= {f"{name}-1.dist-info/{key}": text for key, text in metadata_files.items()}
        contents[f"{name}-1.dist-info/RECORD"] = "".join(f"{key},,\n" for key in contents)
        for key, text in contents.items():
            (site_directory / key).parent.mkdir(parents=True, exist_ok=True)
            (site_directory / key).write_text(text)
        return site_directory

    monkeypatch.setattr(installed_files, "distribution", find_distribution)
    install_distribution("cfspark", ["_cfspark.pth"], ["first[fast]", "pyspark"])
    return install_distribution


def assert_refused(directory, cause):
    assert cause in run_cli("pack", directory / "env.tar.gz", code=2).err
    assert not list(directory.glob("*env.tar.gz"))


def test_the_archive_has_the_dependency_closure_metadata_and_templates(install, tmp_path):
    requirements = ["second; extra == 'fast'", "unused; extra == 'docs'"]
    install("first", ["first/a.py", "first/tests/test_a.py", "../bin/first"], requirements)
    install("second", ["second.py"], ["first"], **{"direct_url.json": "{}"})
    run_cli("pack", tmp_path / "env.tar.gz")
    with tarfile.open(tmp_path / "env.tar.gz") as tar:
        names = set(tar.getnames())
    assert any(name.startswith("cfspark/report/templates/") for name in names)
    assert {name for name in names if not name.startswith("cfspark/")} == {
        *(f"{name}-1.dist-info/METADATA" for name in ("cfspark", "first", "second")),
        *("first/a.py", "second.py", "python"),
    }


def test_a_dependency_that_is_not_installed_is_refused(install, tmp_path):
    assert_refused(tmp_path, "first is not installed")


@pytest.mark.parametrize(
    ("deleted_name", "cause"),
    [("first-1.dist-info/RECORD", "first has no RECORD"), ("a.py", "first lacks 1 of the files")],
)
def test_an_incomplete_dependency_is_refused(install, tmp_path, deleted_name, cause):
    (install("first", ["a.py"]) / deleted_name).unlink()
    assert_refused(tmp_path, cause)


def test_an_editable_dependency_is_refused(install, tmp_path):
    install("first", ["first.pth"], **{"direct_url.json": '{"dir_info": {"editable": true}}'})
    assert_refused(tmp_path, "first is an editable install")


def test_a_library_outside_site_packages_is_refused(install, tmp_path):
    install("first", ["../lib/libfirst.so.1"])
    assert_refused(tmp_path, "libfirst.so.1, which is outside site-packages")


@pytest.mark.skipif(sys.platform != "linux", reason="ldd is specific to Linux")
@pytest.mark.parametrize("installer", ["conda", "pip"])
def test_an_extension_that_links_to_an_unpacked_library_is_refused(install, tmp_path, installer):
    site_directory = install("first", ["a.so"], INSTALLER=installer, WHEEL="Tag: cp3-abi3-linux")
    # Without the rest of its wheel, this extension lacks OpenBLAS.
    shutil.copy(np.linalg._umath_linalg.__file__, site_directory / "a.so")
    assert_refused(tmp_path, "first links to lib")


def test_an_unwritable_archive_is_an_input_error(install, tmp_path):
    install("first")
    assert_refused(tmp_path / "absent", "Cannot write")


@pytest.mark.integration
def test_the_archive_runs_its_kernels_without_the_environment_or_a_compilation(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "packer"))
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
    assert "Packed 1 compiled" in run_cli("pack", tmp_path / "env.tar.gz").err
    (directory := tmp_path / "env").mkdir()
    subprocess.run(["tar", "-xf", tmp_path / "env.tar.gz"], cwd=directory, check=True)
    environment = os.environ | {
        "PATH": f"{Path(sys.base_prefix, 'bin')}:{os.defpath}",
        "XDG_CACHE_HOME": str(tmp_path / "executor"),
    }
    # -S hides the interpreter's own site-packages.
    command = ["env/python", "-S", "-c", DRIVER_PROGRAM + PROGRAM]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment)
    assert json.loads(output) == [str(directory / "cfspark/kernels/multiply.py"), [12, 7], False]
