"""Numba compilation: once for each version of a kernel's source and each CPU."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from types import CodeType, FunctionType
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable

from cfspark.kernels.code_cache import KernelCache

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


def compile_kernel(function: Callable[P, R], allocates: bool = True) -> Callable[P, R]:
    """Compile `function` on its first call from Python. The result does not check bounds."""

    @cache
    def create_dispatcher() -> Callable[P, R]:
        compile_function = numba.njit(error_model="numpy", nogil=True, _nrt=allocates)
        try:
            # This module's source holds the compiler's options.
            key = allocates, inspect.getsource(sys.modules[__name__]), _describe_value(function)
        except OSError:  # The source is not available, as in an interactive session.
            return compile_function(function)
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        dispatcher = compile_function(_copy_with_suffix(cast(FunctionType, function), digest))
        dispatcher._cache = KernelCache(digest)
        return dispatcher

    # A Python function is pickled by name, so a worker reuses the machine code across tasks.
    @wraps(function)
    def call_kernel(*arguments: P.args, **keywords: P.kwargs) -> R:
        return create_dispatcher()(*arguments, **keywords)

    return call_kernel


def compile_nonallocating(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a kernel without reference counting: it cannot allocate, but slices are free."""
    return compile_kernel(function, allocates=False)


def compile_inline(function: F) -> F:
    """Make `function` callable from kernels, without reference counting or allocation."""
    return cast(F, register_jitable(error_model="numpy", _nrt=False)(function))


def compile_fastmath(function: F) -> F:
    """Like `compile_inline`, but allows reassociation so that sums are vectorized."""
    flags = {"reassoc", "contract", "nsz"}
    return cast(F, register_jitable(error_model="numpy", _nrt=False, fastmath=flags)(function))


def _copy_with_suffix(function: FunctionType, suffix: str) -> FunctionType:
    """`function` under a longer name, from which Numba derives its symbols.

    Otherwise two closures of one function, cached by different processes, can share a symbol.
    """
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__qualname__ = f"{function.__qualname__}_{suffix}"
    return copy


def _describe_value(value: Any, callers: tuple[FunctionType, ...] = ()) -> object:
    """What Numba compiles into a kernel that refers to `value`, without paths or addresses."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, int | float | str | np.generic | None):
        return repr(value)
    if isinstance(value, tuple):
        return getattr(value, "_fields", ()), [_describe_value(item, callers) for item in value]
    function = inspect.unwrap(value)  # An intrinsic wraps its definition.
    if not isinstance(function, FunctionType) or function in callers:
        return getattr(value, "__name__", None), getattr(value, "_fields", ())
    names = [name for name in _list_names(function.__code__) if name in function.__globals__]
    dependencies = (
        *(function.__globals__[name] for name in names),
        *(cell.cell_contents for cell in function.__closure__ or ()),
        function.__defaults__,
    )
    description = _describe_value(dependencies, (*callers, function))
    return function.__module__, inspect.getsource(function), description


def _list_names(code: CodeType) -> Iterator[str]:
    """The global and attribute names in `code` and in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)
