"""What finding.py does for a model, for its drafter: a conversion serves without its download."""

from collections.abc import Callable
from pathlib import Path

from genloop_models.capabilities import Capabilities
from genloop_models.files import hub_snapshot_of
from genloop_models.planning.plan import Plan
from genloop_models.source import choices, hub
from genloop_models.source.assistants import FoundAssistant, find_assistant
from genloop_models.source.choices import Choice, Request
from genloop_models.source.kept import all_kept
from genloop_models.source.needs import Needs
from genloop_models.source.opening import Progress, Source
from genloop_models.store.conversions import shelf_of


class StoredDrafter:
    def __init__(self, source: Source, announce: Callable[[str], None]) -> None:
        self._source, self._announce = source, announce
        kept = (
            found for found in all_kept(str(source), is_drafter=True) if not found.is_superseded
        )
        self._kept = {found.choice.request: found.folder for found in kept}
        self._found = self._find(next(iter(self._kept.values()), source))
        self.assistant = self._found.assistant

    def converted(self, plan: Plan, target: Capabilities, progress: Progress | None) -> Path:
        name = choices.normal_name(self._source)
        request = Request(name, None, target.name, plan.precision, is_drafter=True)
        if request in self._kept:
            return self._kept[request]
        found = self._find(self._source) if self._kept else self._found
        folder = found.converted(plan, target, progress)
        if hub_snapshot_of(found.folder) and (shelf := shelf_of(folder)):
            choices.remember(Choice(request, str(shelf.folder)))
        return folder

    def _find(self, source: Source) -> FoundAssistant:
        def announce(pending: hub.Pending) -> bool:
            self._announce(Needs(pending.nbytes).summary(pending.hub_id))
            return True

        with hub.gated_by(announce):
            return find_assistant(source)
