"""Finding a decoder's recurrent and convolution state among its inputs and outputs."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from genloop_models.graph.follow import CAUSAL_CONV, DTYPE_NAMES, LINEAR_ATTENTION, dims, operator
from genloop_models.planning.plan import CacheGroup, CacheTensor

# The input at which each takes its past state. Each gives the present state as its second output.
STATEFUL = {CAUSAL_CONV: 3, LINEAR_ATTENTION: 3, "com.microsoft.GatedDeltaNet": 6}
# Such as past.0.conv, past_conv.0 and past_key_values.0.recurrent_state.
_STATE_NAME = re.compile(r"past(?:_key_values)?(.*(?:conv|recurrent|ssm).*)")


@dataclass(frozen=True)
class State:
    """One tensor of state, which every step reads and replaces whole."""

    tensor: CacheTensor
    present: ir.Value
    updater: str | None  # The operator that makes the present, if no other node reads the past.


def find_states(inputs: Mapping[str, ir.Value], outputs: Mapping[str, ir.Value]) -> list[State]:
    """The state among these inputs. Raises ValueError for any that cannot be held."""
    states = []
    for name, past in inputs.items():
        if (present := _present_of(past, outputs)) is None:
            continue
        shape, dtype = dims(past) or (), DTYPE_NAMES.get(past.dtype or ir.DataType.UNDEFINED, "")
        if "float" not in dtype or len(shape) < 2 or min(shape[1:]) < 1 or shape[0] > 1:
            raise ValueError(
                f"the state {name} is {past.dtype} of shape {past.shape}, and genloop holds only "
                "floats whose sizes after the batch are fixed"
            )
        writer = present.producer()
        is_private = writer is not None and list(past.consumers()) == [writer]
        tensor = CacheTensor(
            name, str(present.name), 1, math.prod(shape[1:]), dtype, state_shape=shape[1:]
        )
        states.append(State(tensor, present, operator(writer) if writer and is_private else None))
    return states


def state_groups(states: list[State], in_place: frozenset[str]) -> tuple[CacheGroup, ...]:
    """`in_place` are the operators that may be given one buffer as both past and present."""
    shared = tuple(state.tensor for state in states if state.updater in in_place)
    swapped = tuple(state.tensor for state in states if state.updater not in in_place)
    groups = (
        CacheGroup("inplace", "state", tensors=shared),
        CacheGroup("swap", "state", tensors=swapped),
    )
    return tuple(group for group in groups if group.tensors)


def _present_of(past: ir.Value, outputs: Mapping[str, ir.Value]) -> ir.Value | None:
    """State is known by the operator that takes it or, where that is spelt out, by its name."""
    for node, position in past.uses():
        present = next((value for value in node.outputs[1:2] if value.is_graph_output()), None)
        if present and STATEFUL.get(operator(node)) == position:
            return present
    match = _STATE_NAME.fullmatch(str(past.name))
    return outputs.get(f"present{match[1]}") if match else None
