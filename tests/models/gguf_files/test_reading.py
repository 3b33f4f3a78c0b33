"""Headers and blocks against the `gguf` library, and the errors for files that are wrong."""

import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import genloop
import ggufs
from genloop_models.checkpoint.compressed import dequantize
from genloop_models.checkpoint.gguf import weights
from genloop_models.checkpoint.gguf.blocks import REPACKINGS
from genloop_models.checkpoint.gguf.header import read_header
from genloop_models.checkpoint.gguf.model import read_gguf_model
from support import DATA, fresh_model

LLAMA = DATA / "gguf" / "llama.gguf"
SCALARS = [st.integers(-(2**31), 2**31 - 1), st.floats(width=32, allow_nan=False), st.booleans()]
SCALARS.append(st.text(min_size=1, max_size=9))
VALUES = st.one_of(*SCALARS, *(st.lists(kind, min_size=1, max_size=5) for kind in SCALARS))
TENSORS = st.tuples(
    st.sampled_from(["F32", "BF16", "Q4_0", "Q6_K"]),
    st.lists(st.integers(1, 3), max_size=3).map(lambda outer: (*outer, 256)),
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf") / "model.gguf"


@settings(max_examples=40)
@given(st.dictionaries(st.text(min_size=1), VALUES, max_size=6), st.lists(TENSORS, max_size=4))
def test_a_header_is_what_the_library_wrote(scratch, values, listed):
    metadata = {"general.architecture": "any", **values}
    tensors = {f"t{n}": ggufs.random_tensor(*own, seed=n) for n, own in enumerate(listed)}
    header = read_header([ggufs.write(scratch, metadata, tensors)])
    assert header.metadata.values == metadata
    assert [(own.ggml_type.name, own.shape) for own in header.tensors.values()] == listed
    for name, own in tensors.items():
        assert np.array_equal(
            weights.GgufWeight.from_tensor(header.tensors[name]).read_all(), ggufs.floats(*own)
        )


@pytest.mark.parametrize("kind", REPACKINGS, ids=lambda kind: kind.name)
def test_repacked_blocks_are_the_librarys_weights(scratch, kind, monkeypatch):
    monkeypatch.setattr(weights, "_STRIP_WEIGHTS", 1024)
    stored = ggufs.random_tensor(kind.name, (9, 512))
    header = read_header([ggufs.write(scratch, {"general.architecture": "any"}, {"t": stored})])
    weight = weights.GgufWeight.from_tensor(header.tensors["t"])
    (bits, block, *_), widths = weight.form, weight.form.component_widths(512)
    codes, scales, *offsets = planes = [weight.component_rows(n, 2, 9) for n in range(len(widths))]
    assert [plane.shape for plane in planes] == [(7, width) for width in widths]
    rows = dequantize(codes, scales, bits) + sum(np.repeat(o / block, block, 1) for o in offsets)
    assert np.abs(rows - ggufs.floats(*stored)[2:]).max() <= (1e-7 if offsets else 0)


@pytest.fixture(scope="module")
def table():
    return read_header([LLAMA]).tensors["token_embd.weight"]


@given(st.data())
def test_any_rows_of_a_rearranged_matrix_are_those_of_the_whole(table, data):
    values = np.arange(2 * 3 * 4 * 2, dtype=np.float32).reshape(2, 3, 4, 2)
    gate, up, flat = (
        weights.transform_weight(weights.GgufWeight.from_tensor(table), lambda _, own=own: own)
        for own in (*values, values.reshape(24, 2))
    )
    start = data.draw(st.integers(0, 23))
    rows = slice(start, stop := data.draw(st.integers(start + 1, 24)))
    joined, halves = np.concatenate(values, axis=1), values.reshape(4, 3, 2, 2).swapaxes(1, 2)
    assert (
        weights.join_gate_up(gate, up).float_rows(start, stop) == joined.reshape(24, 2)[rows]
    ).all()
    assert (
        weights.unpermute_qk(flat, 6).float_rows(start, stop) == halves.reshape(24, 2)[rows]
    ).all()


@settings(max_examples=60)
@given(st.integers(0, LLAMA.stat().st_size - 1) | st.integers(0, 200))
def test_a_file_that_is_cut_anywhere_is_called_truncated(scratch, length):
    scratch.write_bytes(LLAMA.read_bytes()[:length])
    with pytest.raises(genloop.ModelError, match="is truncated"):
        read_gguf_model(scratch)


@pytest.mark.parametrize("name", ["llama.gguf", "gemma4-moe-Q4_0/model.gguf"])
@settings(max_examples=150)
@given(st.data())
def test_a_damaged_header_is_read_or_refused(scratch, name, data):
    content = bytearray((DATA / "gguf" / name).read_bytes())
    settings_end, tensors_start = content.index(b"tokenizer.ggml"), content.index(b".weight")
    places = st.integers(0, settings_end) | st.integers(tensors_start, tensors_start + 1500)
    for place, byte in data.draw(
        st.dictionaries(places, st.binary(min_size=1, max_size=1))
    ).items():
        content[place] = byte[0]
    scratch.write_bytes(content)
    try:
        assert read_gguf_model(scratch).weights
    except genloop.ModelError as error:
        assert str(scratch) in str(error)


def with_type(number):
    content = bytearray(LLAMA.read_bytes())
    at = content.index(b"blk.0.ffn_down.weight") + len("blk.0.ffn_down.weight") + 4 + 16
    content[at : at + 4] = struct.pack("<I", number)
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: LLAMA.read_bytes()[:-100], r"is truncated: it has [\d,]+ of [\d,]+ bytes"),
        (lambda: with_type(250), "'blk.0.ffn_down.weight' has the unknown tensor type 250"),
        (lambda: with_type(ggufs.Kind.I16), "'blk.0.ffn_down.weight' has the tensor type I16"),
        (lambda: b"<!DOCTYPE html>", "is not a GGUF file"),
        (lambda: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda: b"GGUF" + struct.pack("<I", 1), "of version 1"),
        (lambda: b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (lambda: b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 62), "impossibly long"),
    ],
)
def test_a_wrong_file_is_explained(scratch, content, message):
    scratch.write_bytes(content())
    with pytest.raises(genloop.ModelError, match=message):
        fresh_model(scratch)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "has the architecture 'mamba'.* reads gemma3, "),
        ({"general.architecture": "clip"}, {}, "is an mmproj file"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count is 8"),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count is 8"),
        ({"llama.feed_forward_length": 96}, {}, r"blk.0.ffn_gate.weight has shape \[64, 32\]"),
        ({"split.count": 3}, {}, "is one of 3 shards"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, 'tokenizer.ggml.model is "rwkv"'),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}, {}, "pre-tokenizer 'new'"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks a tensor.*layers.1.mlp.up_proj"),
        ({}, {"blk.0.attn_sinks.weight": ("F32", np.ones(4, np.float32))}, "attn_sinks.*no place"),
        ({}, {"output_norm.weight": ("F32", np.full(32, np.nan, np.float32))}, "NaN"),
    ],
)
def test_a_model_that_cannot_be_run_is_explained(scratch, metadata, tensors, message):
    with pytest.raises(genloop.ModelError, match=message):
        fresh_model(ggufs.changed(LLAMA, scratch, metadata, tensors))


def test_another_alignment_is_followed(scratch):
    writer, values = gguf.GGUFWriter(scratch, "any"), np.arange(5, dtype=np.float32)
    writer.add_custom_alignment(256)
    for name in "ab":
        writer.add_tensor(name, values)
    ggufs.finish(writer)
    assert (
        weights.GgufWeight.from_tensor(read_header([scratch]).tensors["b"]).read_all() == values
    ).all()
