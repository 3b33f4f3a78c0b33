"""How many weights a decoder's matrices have, given only its sizes."""

from dataclasses import replace

from genloop_models.families.architecture import Architecture, DeltaNet


def head_share(model: Architecture) -> float:
    """The head's share of the weights that one token is multiplied by."""
    head = model.vocab_size * model.hidden_size
    return head / (head + _in_layers(model, model.experts.routed if model.experts else 0))


def weight_count(model: Architecture) -> int:
    """A tied head counts twice, because providers hold it in two layouts."""
    count = 2 * model.vocab_size * model.hidden_size
    count += _in_layers(model, model.experts.count if model.experts else 0)
    if model.mtp_layer:  # Its session has a table and a head of its own.
        head = replace(model, layers=(model.mtp_layer,), mtp_layer=None)
        count += weight_count(head) + 2 * model.hidden_size**2
    if extra := model.per_layer_inputs:
        count += len(model.layers) * extra.size * extra.vocab_size
    return count


def _in_layers(model: Architecture, experts: int) -> int:
    rows = 0
    for layer in model.layers:
        kv_heads = layer.kv_heads if layer.donor is None else 0
        rows += 3 * layer.mlp_size
        if isinstance(layer.recurrence, DeltaNet):
            rows += sum(layer.recurrence.widths) + 2 * layer.recurrence.widths[2]
        elif layer.recurrence:
            rows += 4 * model.hidden_size
        else:
            rows += ((2 + model.output_gate) * model.heads + 2 * kv_heads) * layer.head_size
        if model.experts:
            rows += 3 * experts * model.experts.size
        if model.per_layer_inputs:
            rows += 3 * model.per_layer_inputs.size
    return rows * model.hidden_size
