"""Sets this process's environment variables, either permanently or within a `with` statement."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

EnvVars = Mapping[str, str | None]  # None stands for a variable that is not set.


def set_env_vars(variables: EnvVars) -> None:
    given = {name: value for name, value in variables.items() if value is not None}
    os.environ.update(given)
    for name in variables.keys() - given.keys():
        os.environ.pop(name, None)


@contextmanager
def temporary_env_vars(variables: EnvVars) -> Iterator[EnvVars]:
    """Set environment variables for the duration of a `with` statement.

    Yield the variables' previous values. A value of None means that a variable is unset.
    """
    before = {name: os.environ.get(name) for name in variables}
    set_env_vars(variables)
    try:
        yield before
    finally:
        set_env_vars(before)
