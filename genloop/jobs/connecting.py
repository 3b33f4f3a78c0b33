"""Connects to a Ray cluster, or starts a local cluster that contacts no other host."""

import logging
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from genloop import GenloopError
from genloop.processes.environment import EnvVars, temporary_env_vars


@contextmanager
def ray_connection(address: str) -> Iterator[tuple[Any, EnvVars]]:
    """Connect to a Ray cluster for the duration of a `with` block.

    The address "local" starts a new cluster, with a temporary home folder. Yield the `ray` module,
    and the environment variables that each worker must set to get the real home folder back.
    """
    # A local job should not contact the network. But a new cluster queries three clouds' metadata
    # servers, even with usage statistics off. A cluster configuration in the home folder stops
    # that, so Ray gets a temporary home with an empty one. Workers restore the real home from
    # `before`, so that they can find the user's files.
    home = _make_temporary_home() if address == "local" else None
    with temporary_env_vars(_local_cluster_environment(home) if home else {}) as before:
        ray = _connect(address)
    try:
        yield ray, before
    finally:
        ray.shutdown()
        if home:  # Not earlier, since a Ray process that is still starting needs the file.
            shutil.rmtree(home, ignore_errors=True)


def _make_temporary_home() -> str:
    home = tempfile.mkdtemp(prefix="genloop-ray-")
    Path(home, "ray_bootstrap_config.yaml").write_text("{}", "utf-8")
    return home


def _local_cluster_environment(home: str) -> EnvVars:
    return {
        "HOME": home,
        "USERPROFILE": home,
        "PYTHONUSERBASE": site.getuserbase(),  # Ray may have been installed with `--user`.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps it on loopback.
    }


def _connect(address: str) -> Any:
    """Connect to the Ray cluster at `address`, and return the `ray` module."""
    # Ray reads environment variables on import, so import it only after the caller has set them.
    try:
        import ray
        import ray.data
    except ImportError:
        raise GenloopError(
            "--ray needs Ray Data. Install genloop's `ray` extra, or `ray[data]`."
        ) from None
    try:
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as cause:
        raise GenloopError(f"Ray cannot be reached at {address}: {cause}") from None
    return ray
