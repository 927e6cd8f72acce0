"""Kernels are compiled once, wherever their source is and whenever it was written."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import namedtuple

import numpy as np
import pytest
from numba.core import event

from cfspark.common.cache_directory import get_cache_directory
from cfspark.kernels import code_cache
from cfspark.kernels.jit import compile_kernel
from tests.command import ROOT

PROGRAM = """
import json, numpy as np
from numba.core import event
from cfspark.kernels import multiply
with event.install_recorder("numba:compile") as recorder:
    counts = multiply._count_flops(np.array([0, 2, 3]), np.array([0, 1, 1]), np.array([5, 7]))
print(json.dumps([multiply.__file__, counts.tolist(), bool(recorder.buffer)]))
"""


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(code_cache, "PACKED_DIRECTORY", tmp_path / "packed")


def call_kernel(function, *arguments):
    """The result of a new dispatcher for `function`, and whether it had to compile."""
    with event.install_recorder("numba:compile") as recorder:
        return compile_kernel(function)(*arguments), bool(recorder.buffer)


def create_adder(addend):
    def add_offset(value):
        return value + addend

    return add_offset


def move_entries_to_packed_directory():
    entries = code_cache.list_cached_kernels()
    code_cache.PACKED_DIRECTORY.mkdir(mode=0o755)
    for entry in entries:
        shutil.move(entry, code_cache.PACKED_DIRECTORY)


def test_a_copy_of_the_package_with_another_path_and_mtime_does_not_compile(tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "cfspark", copy / "cfspark", copy_function=shutil.copy)
    outputs = [
        json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=directory))
        for directory in (ROOT, copy)
    ]
    assert outputs == [
        [str(ROOT / "cfspark/kernels/multiply.py"), [12, 7], True],
        [str(copy / "cfspark/kernels/multiply.py"), [12, 7], False],
    ]


def test_each_signature_and_closure_has_a_separate_entry():
    cases = [(1, 2, 3), (1, 2.5, 3.5), (10, 2, 12), (np.int32(20), 2, 22)]
    for compiles in (True, False):
        for addend, value, expected in cases:
            assert call_kernel(create_adder(addend), value) == (expected, compiles)


def test_reordered_fields_of_an_argument_are_compiled_again():
    def get_start(span):
        return span.start

    for fields, expected in (("start end", 1), ("end start", 2)):
        assert call_kernel(get_start, namedtuple("Span", fields)(1, 2)) == (expected, True)


def test_a_truncated_entry_is_replaced():
    call_kernel(create_adder(1), 2)
    (entry,) = code_cache.list_cached_kernels()
    entry.write_bytes(entry.read_bytes()[:-10])
    assert [call_kernel(create_adder(1), 2) for _ in range(2)] == [(3, True), (3, False)]


@pytest.mark.parametrize(("mode", "compiles"), [(0o555, False), (0o775, True), (0o757, True)])
def test_packed_entries_are_loaded_unless_other_users_can_write_them(mode, compiles):
    call_kernel(create_adder(1), 2)
    move_entries_to_packed_directory()
    code_cache.PACKED_DIRECTORY.chmod(mode)
    assert call_kernel(create_adder(1), 2) == (3, compiles)


def test_an_entry_for_another_cpu_is_not_loaded(monkeypatch):
    call_kernel(create_adder(1), 2)
    monkeypatch.setattr("numba.core.codegen.CPUCodegen.magic_tuple", lambda _: ("other CPU",))
    assert call_kernel(create_adder(1), 2) == (3, True)


def test_without_a_writable_home_the_cache_is_in_the_temporary_directory(tmp_path):
    (tmp_path / "home").touch()
    assert [call_kernel(create_adder(1), 2) for _ in range(2)] == [(3, True), (3, False)]
    (entry,) = code_cache.list_cached_kernels()
    assert entry.is_relative_to(tmp_path / "temporary")


@pytest.mark.parametrize(
    ("mode", "is_foreign", "is_used"),
    [(0o755, False, True), (0o1777, False, True), (0o777, False, False), (0o755, True, False)],
)
def test_a_directory_that_another_user_can_replace_is_not_used(
    monkeypatch, mode, is_foreign, is_used
):
    if is_foreign and os.geteuid():
        pytest.skip("Only root can change a directory's owner")
    # Not under tmp_path, whose mode already denies access to other users.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chmod(home, mode)  # noqa: PTH101
        os.chown(home, 12345 if is_foreign else -1, -1)
        monkeypatch.setenv("XDG_CACHE_HOME", home)
        assert get_cache_directory(b"key").is_relative_to(os.path.realpath(home)) == is_used
