"""Every error and warning that genloop raises on purpose."""

import warnings


class GenloopError(Exception):
    """The base of genloop's errors. The message names the cause and the remedy."""


class ArgumentError(GenloopError, ValueError):
    """An argument is wrong. Nothing was changed."""


class TooLongError(ArgumentError):
    """A prompt is longer than the model's context or `max_length` allows."""


class ModelError(GenloopError):
    """A model's files are missing, damaged or unsupported."""

    _is_unsupported = False


class ProviderError(GenloopError):
    """An execution provider is absent, cannot run the graph, or failed in a forward pass."""


class OutOfMemoryError(GenloopError, MemoryError):
    """A request needs more memory than the device has free."""

    # True if the request would not fit even with no other running, though a shorter one might.
    is_too_long = False


class BusyError(GenloopError):
    """A `Generator`, a `Chat` or another exclusive resource is already in use."""


class GenloopWarning(UserWarning):
    """Warns that something in a model's files is suspect or was ignored."""


# Tracebacks and pickles name a class by its module. Users know these as `genloop.ModelError` and
# so on, and `genloop` must export every one of them for unpickling to find it.
for _public in (
    GenloopError,
    ArgumentError,
    TooLongError,
    ModelError,
    ProviderError,
    OutOfMemoryError,
    BusyError,
    GenloopWarning,
):
    _public.__module__ = "genloop"


def unsupported_model_error(message: str) -> ModelError:
    """Make a ModelError for a model whose files are intact but whose kind is unsupported."""
    error = ModelError(message)
    error._is_unsupported = True
    return error


def is_unsupported(error: ModelError) -> bool:
    """Return whether the error is about an intact model of a kind that genloop does not support."""
    return error._is_unsupported


def warn(message: str) -> None:
    """Issue a GenloopWarning, attributed to the caller of the function that calls `warn`."""
    warnings.warn(message, GenloopWarning, stacklevel=3)


def format_bytes(nbytes: float) -> str:
    """Return a size in binary units, such as "1.50 GiB"."""
    for unit in ("B", "KiB", "MiB"):
        if abs(nbytes) < 1024:
            return f"{nbytes:.0f} {unit}" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.2f} GiB"
