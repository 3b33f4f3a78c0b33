"""Checks that a Gemma 4 model can use a given draft model, and builds the drafting graph."""

from genloop.progress import print_notice, progress_bar
from genloop_models.errors import ArgumentError
from genloop_models.package.package import Package
from genloop_models.planning import compiled
from genloop_models.planning.cache import prepare_draft_step
from genloop_models.planning.draft_plan import DraftStep, TargetTensors, match_target
from genloop_models.planning.prepared import PlanOptions, PreparedModel
from genloop_models.source.drafters import DrafterResolver
from genloop_models.source.opening import Source


class DrafterPairing:
    """Sets up speculative decoding for a Gemma 4 model, with its assistant as the draft model.

    The assistant is a small companion model that reads the main model's hidden state and KV cache.
    """

    def __init__(self, drafter: Source, target: Source) -> None:
        self._drafter = DrafterResolver(drafter, print_notice)
        self._error_prefix = f"The drafter {drafter} cannot draft for {target}"

    def check_target(self, package: Package, rewrite: bool) -> None:
        """Raise ArgumentError if the main model cannot work with Gemma 4's draft model.

        The main model must be Gemma 4. The draft model reads its hidden state, which genloop
        exposes by editing the ONNX graph. Editing is impossible with `rewrite=False`, or if the
        model is precompiled (EPContext).
        """
        # These checks read no ONNX graph, so that they can run early in a load.
        prefix, family = self._error_prefix, package.model_type
        if not family.startswith("gemma4"):
            kind = f"of type {family!r:.60}" if family else "of no declared type"
            raise ArgumentError(f"{prefix}: it is for Gemma 4, and the model is {kind}.")
        if compiled.is_compiled(package.folder):
            raise ArgumentError(
                f"{prefix}: a compiled package gives out neither its hidden state nor its "
                "embeddings. Load the package that it was compiled from."
            )
        if not rewrite:
            raise ArgumentError(
                f"{prefix}: it needs the model's hidden state, which only a rewrite gives "
                "out. Leave rewrites on."
            )

    def plan_draft_step(
        self, package: Package, prepared: PreparedModel, options: PlanOptions
    ) -> tuple[DraftStep, TargetTensors]:
        """Build the ONNX graph that drafts one token, converting the draft model if necessary.

        `package` and `prepared` describe the main model, whose hidden state and KV cache the draft
        model reads. Return the graph, and a description of the main model's tensors that it reads.
        """
        found = match_target(self._drafter.assistant, prepared.plan, self._error_prefix)
        with progress_bar("Converting the drafter", in_bytes=True) as report:
            folder = self._drafter.ensure_converted(prepared.plan, options.capabilities, report)
        return prepare_draft_step(folder, package, found, options, self._error_prefix), found
