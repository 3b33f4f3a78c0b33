"""Memoising slow results on disk, so that later processes need not compute them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from genloop_models.files import cache_dir
from genloop_models.store.fingerprints import code_fingerprint, digest
from genloop_models.store.records import read_binary_record, write_binary_record

T = TypeVar("T")


def memoise_on_disk(key: str, compute: Callable[[], T], result_type: Any = bytes) -> T:
    """Return the result of `compute`, memoised on disk across processes.

    `key` must cover everything that the result depends on, apart from the code of genloop_models.
    """
    path = cache_dir() / "memos" / digest(key, code_fingerprint())
    value: T | None = read_binary_record(path, result_type)
    if value is None:
        value = compute()
        with suppress(OSError):
            write_binary_record(path, value)
    return value
