"""Planning a draft step, or reading the result of an earlier load from the cache."""

from pathlib import Path

from genloop_models.package.package import Package
from genloop_models.planning.assistant.plan import DraftStep, Fit
from genloop_models.planning.cache import cached
from genloop_models.planning.prepared import PlanOptions, Prepared
from genloop_models.store.fingerprints import file_fingerprint


def prepare_draft_step(
    folder: Path, package: Package, target: Prepared, fit: Fit, options: PlanOptions, refusal: str
) -> DraftStep:
    """Plan the draft step of the converted assistant in `folder`, or read it from the cache.

    `package` is the target model. `refusal` starts the message of any ArgumentError.
    """

    def build(scratch: Path | None) -> DraftStep:
        from genloop_models.planning.assistant.planner import make_draft_step

        return make_draft_step(folder, package, fit, options, refusal)

    files = sorted(path.resolve() for path in folder.iterdir() if path.is_file())
    return cached(package, options, DraftStep, build, key=(file_fingerprint(files), fit))
