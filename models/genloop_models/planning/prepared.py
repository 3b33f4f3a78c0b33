"""The input and output types of planning, the stage that analyses and rewrites a model's graphs."""

from dataclasses import dataclass

from genloop_models.capabilities import Capabilities
from genloop_models.package.weights import ExternalDataFile, SerialisedGraph
from genloop_models.planning.plan import CacheMode, Plan
from genloop_models.planning.step_program import NO_LOWERING, Lowering


@dataclass(frozen=True)
class PlanOptions:
    """The options that affect how a model's graphs are analysed and rewritten at load."""

    capabilities: Capabilities
    cache_mode: CacheMode = "auto"
    rewrite: bool = True
    # Whether MatMulNBits may quantise its activations, where its `accuracy_level` asks to.
    rounds_activations: bool = True
    # Whether the logits get a last column that says how near expert routing came to a tie.
    reports_ties: bool = False
    # Whether the hidden state after the final norm becomes an output, for a drafter.
    exposes_hidden: bool = False
    # Whether the cache becomes int8, in each layer where the provider can take that.
    int8_cache: bool = False
    # Whether to lower the decoder to a step program, for genloop's fused kernels.
    for_fused_kernels: bool = False


@dataclass(frozen=True)
class PreparedModel:
    """A model's ready-to-run ONNX graphs, with the `Plan` that describes how to call them."""

    plan: Plan
    graphs: dict[str, SerialisedGraph]  # The plan's programs, the embedding graph and the encoders.
    data_files: tuple[ExternalDataFile, ...]  # The package's weight files that those graphs read.
    lowering: Lowering = NO_LOWERING
