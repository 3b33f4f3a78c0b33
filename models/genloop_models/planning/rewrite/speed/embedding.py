"""Merges a model's embedding graph into its decoder graph, so that a forward pass is one call.

For each image or audio token, the embedding graph looks up a feature vector from the encoder.
Computing the lookup indices in the graph would prevent graph capture on every provider. So the
merged graph takes the indices as an input, `feature_rows`.
"""

import posixpath

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import (
    DTYPES,
    PatternMismatchError,
    constant_list,
    dims,
    dtype_name,
    input_of,
    is_weight,
    last_dim,
    match_producer,
    operator,
    require,
    scalar,
)
from genloop_models.graph.preflight import find_problems
from genloop_models.graph.shapes import as_shape
from genloop_models.package.media import ENCODER_FIELDS, FEATURE_INPUTS
from genloop_models.package.package import Package
from genloop_models.planning.plan import EMBEDDING_ROLES, Feed
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.providers.narrow import pad_narrow_matrices

_PREFIX = "embedding/"


def merge_embedding(
    editor: Editor,
    decoder_graph: GraphFile,
    embedding_graph: GraphFile,
    package: Package,
    capabilities: Capabilities,
) -> None:
    """Copy the embedding graph's nodes into the decoder, so that the decoder takes token ids.

    The copied nodes replace decoder inputs such as `inputs_embeds`. If merging is not possible,
    raise PatternMismatchError and leave the decoder unchanged. Do not reuse `embedding_graph`
    afterwards, because it may be edited even if the merge fails.
    """
    wanted = [feed for feed in editor.feeds if feed.role in EMBEDDING_ROLES]
    embedder = Editor(embedding_graph.model, prefix="by_row/")  # For unique new names.
    outputs = {str(value.name): value for value in embedder.graph.outputs}
    require(embedder.opset == editor.opset, "its operator set is not the decoder's")
    require(not embedding_graph.model.functions, "it has functions")
    require(wanted and all(feed.role in outputs for feed in wanted), "it lacks an output")
    ids = next((value for value in embedder.graph.inputs if value.name == "input_ids"), None)
    if ids is None or ids.dtype != ir.DataType.INT64:
        raise PatternMismatchError("it does not take input_ids as int64")
    _gather_features_by_row(embedder, ids, package)
    embedder.sort_and_prune()
    num_inputs = len(embedder.graph.inputs)
    require(num_inputs == 1 + len(embedder.feeds), "it uses features in another way")
    require(not any(embedder.graph.subgraphs()), "it has subgraphs")
    pad_narrow_matrices(embedding_graph, capabilities)
    require(not find_problems(embedding_graph.model, capabilities), "the provider cannot run it")
    computed = {operator(node) for node in embedder.graph if not is_weight(node.outputs[0])}
    replayed = capabilities.capturable_operators
    require(not replayed or computed <= replayed, "it would keep steps from being captured")

    declared = next((feed for feed in editor.feeds if feed.role == "input_ids"), None)
    require(not declared or declared.dtype == "int64", "the decoder's ids are of another type")
    copies = {ids: editor.get_or_add_input(declared or Feed("", "input_ids", "int64", (-1, -1)))}
    copies |= {embedder.get_or_add_input(f): editor.get_or_add_input(f) for f in embedder.feeds}
    copies |= _import_weights(editor, decoder_graph, embedding_graph)
    _copy_nodes(editor, embedder, copies)
    results = {str(value.name): copies[value] for value in embedder.graph.outputs}
    for feed in wanted:
        old = editor.get_or_add_input(feed)
        old.replace_all_uses_with(_cast_and_reshape(editor, results[feed.role], feed))


def _gather_features_by_row(editor: Editor, ids: ir.Value, package: Package) -> None:
    """Add an input, `feature_rows`, that says which image or audio feature each token should get.

    The encoder outputs a matrix of features, with one row for each image or audio token. An
    exported embedding graph computes each token's row number itself, using nodes that prevent graph
    capture. With the new input, the runtime supplies the row numbers instead.
    """
    features = {str(value.name): value for value in editor.graph.inputs if value is not ids}
    # The placeholder token, if one is declared, of each kind of media that has an encoder.
    tokens = {
        FEATURE_INPUTS[kind]: package.media_tokens[kind].placeholder
        for kind, role in ENCODER_FIELDS.items()
        if getattr(package.graphs, role)
    }
    require(not features or tokens.keys() <= features.keys(), "it takes only some kinds of media")
    looked_up = None
    for where in [node for node in editor.graph if node.op_type == "Where"]:
        table = match_producer(input_of(match_producer(where.inputs[1], "Gather"), 0), "Concat")
        name = next((n for n, value in features.items() if table and value in table.inputs), None)
        if name is None:
            continue
        is_placeholder = _find_placeholder_equal(where.inputs[0], ids)
        condition = editor.op("Unsqueeze", is_placeholder.outputs[0], editor.constant([2]))
        where.replace_input_with(0, condition)
        if name in tokens:
            require(scalar(is_placeholder.inputs[1]) == tokens[name], "its placeholder is another")
            looked_up = looked_up or _gather_media_features(editor, features[name])
            where.replace_input_with(1, looked_up)
        else:  # With no encoder, this kind never has any features.
            where.replace_input_with(1, editor.constant([0], _float_type(features[name])))
    embeddings = next((v for v in editor.graph.outputs if v.name == "inputs_embeds"), None)
    if tokens and embeddings and not features:
        # The graph embeds every token as text, and leaves it to the runtime to put media in.
        is_text = editor.op("Equal", _feature_rows(editor), editor.constant(0, "int32"))
        is_text = editor.op("Unsqueeze", is_text, editor.constant([2]))
        mixed = editor.op("Where", is_text, embeddings, _gather_media_features(editor, embeddings))
        mixed.type, mixed.shape = embeddings.type, embeddings.shape
        editor.graph.outputs[editor.graph.outputs.index(embeddings)] = mixed
        mixed.name, embeddings.name = embeddings.name, editor.new_name("text")


def _find_placeholder_equal(condition: ir.Value | None, ids: ir.Value) -> ir.Node:
    """Find the test `ids == image_token_id`, or its audio equivalent, in a Where's `condition`.

    Return the Equal node. Raise PatternMismatchError if the condition has any other form.
    """
    unsqueeze = match_producer(condition, "Unsqueeze")
    test = input_of(unsqueeze, 0)
    # A graph may also check that there are enough features. The runtime always gives enough.
    if (both := match_producer(test, "And")) and match_producer(both.inputs[1], "Less"):
        test = both.inputs[0]
    equal = match_producer(test, "Equal")
    axes = constant_list(input_of(unsqueeze, 1))
    if not equal or equal.inputs[0] is not ids or axes not in ([2], [-1]):
        raise PatternMismatchError("it places features in a way that genloop cannot follow")
    return equal


def _feature_rows(editor: Editor) -> ir.Value:
    return editor.get_or_add_input(Feed("", "feature_rows", "int32", (-1, -1)))


def _gather_media_features(editor: Editor, template: ir.Value) -> ir.Value:
    """Add a Gather that looks up each token's image or audio feature vector.

    It computes `image_features[feature_rows]`. Both are graph inputs, and are added if missing. The
    feature vectors take their type and width from `template`.
    """
    width = last_dim(template)
    require(width > 0, "its embeddings have no declared width")
    # Despite its name, `image_features` holds audio features too. Its row 0 is all zeros, and text
    # tokens point to that row.
    feed = Feed("", "image_features", _float_type(template), (-1, width))
    return editor.op("Gather", editor.get_or_add_input(feed), _feature_rows(editor), axis=0)


def _float_type(value: ir.Value) -> str:
    dtype = dtype_name(value)
    require("float" in dtype, "its features are not floats")
    return dtype


def _import_weights(
    editor: Editor, decoder_graph: GraphFile, embedding_graph: GraphFile
) -> dict[ir.Value, ir.Value]:
    """Add the embedding graph's weights to the decoder graph.

    Return a map from each of the embedding graph's initializers to the matching value in the
    decoder. If both graphs read the same stored tensor, as with a tied LM head, the decoder's
    initializer is reused.
    """

    def storage_key(graph_file: GraphFile, tensor: ir.ExternalTensor) -> tuple[object, ...]:
        path = posixpath.join(posixpath.dirname(graph_file.name), str(tensor.location))
        return path, tensor.offset, tensor.dtype, tensor.shape.numpy()

    held = {
        storage_key(decoder_graph, value.const_value): value
        for value in editor.graph.initializers.values()
        if isinstance(value.const_value, ir.ExternalTensor)
    }
    decoder_graph.real_paths.update({_PREFIX + k: v for k, v in embedding_graph.real_paths.items()})
    adopted = {}
    for value in embedding_graph.model.graph.initializers.values():
        tensor = value.const_value
        assert tensor is not None
        same = None
        if isinstance(tensor, ir.ExternalTensor):
            same = held.get(storage_key(embedding_graph, tensor))
        adopted[value] = same or editor.import_constant(tensor, value.name, _PREFIX)
    return adopted


def _copy_nodes(editor: Editor, embedder: Editor, copies: dict[ir.Value, ir.Value]) -> None:
    for node in embedder.graph:
        inputs = (value and copies[value] for value in node.inputs)
        count = len(node.outputs)
        copy = editor.node(operator(node), *inputs, output_count=count, **node.attributes)
        copy.name = f"{_PREFIX}{node.name or copy.name}"
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            # The two graphs may use one name for different lengths.
            sizes = dims(old) if old.shape is not None else None
            new.type = old.type
            new.shape = None if sizes is None else as_shape(sizes)
            copies[old] = new


def _cast_and_reshape(editor: Editor, value: ir.Value, feed: Feed) -> ir.Value:
    """Convert an embedding graph's output to the type and shape of the decoder input `feed`."""
    dtype = DTYPES[feed.dtype]
    if feed.shape and len(dims(value) or ()) != len(feed.shape):
        value, given = editor.reshape(value, 0, 0, *feed.shape[2:]), value.type
        value.type = given
    if value.dtype != dtype:
        value = editor.op("Cast", value, to=int(dtype))
    value.type = ir.TensorType(dtype)
    value.shape = as_shape(feed.shape) if feed.shape else None
    return value
