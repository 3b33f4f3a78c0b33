"""Decides which names of a report's model, adapter and drafter are public, and which are paths."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from genloop.report.privacy import Redactor
from genloop_models.errors import ModelError
from genloop_models.package.adapter import BASE, CONFIG
from genloop_models.package.section import Section
from genloop_models.source import hub


def redactor_for(sources: Sequence[str], paths: Sequence[str], label: str | None) -> Redactor:
    """Return a redactor that hides `paths`, and each of `sources` that is not a public Hub id.

    The first source is the model. A mistyped path can look like a Hub id, so an id counts as public
    only once it is downloaded. If the user gave the model a `label`, only that label is public.
    """
    names = [*sources, *filter(None, map(_base_named_in, sources))]
    public = [label] if label else [name for name in names if hub.is_downloaded(name)]
    private = [name for name in names if name not in public]
    return Redactor(sources[0] if sources[0] in private else None, [*paths, *private], public)


def _base_named_in(source: str) -> str | None:
    """Return the base model that an adapter names, which is often a private path, or None."""
    with suppress(ModelError):
        return Section.read(Path(source), CONFIG).get(BASE, str)
    return None
