"""Sets this process's environment variables, either permanently or within a `with` statement."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

Variables = Mapping[str, str | None]  # None stands for a variable that is not set.


def set_variables(variables: Variables) -> None:
    given = {name: value for name, value in variables.items() if value is not None}
    os.environ.update(given)
    for name in variables.keys() - given.keys():
        os.environ.pop(name, None)


@contextmanager
def temporary_variables(variables: Variables) -> Iterator[Variables]:
    """Set environment variables for the duration of a `with` statement.

    Yield the variables' previous values. A value of None means that a variable is unset.
    """
    before = {name: os.environ.get(name) for name in variables}
    set_variables(variables)
    try:
        yield before
    finally:
        set_variables(before)
