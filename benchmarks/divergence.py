"""How far `int4` and llama.cpp's formats are from float32: KL divergence and top-1 agreement.

Each format runs in its own runtime, on the same token ids. No choice in the converter was made by
looking at these texts.
"""

import ctypes
import heapq
import inspect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import genloop
from genloop.api.model import runtime_of
from genloop.bench.columns import Row
from genloop.engine.direct import all_logits
from genloop_models import families
from genloop_models.checkpoint.safetensors import Checkpoint
from genloop_models.files import read_json
from genloop_models.source.opening import open_checkpoint
from peers import THREADS

Logits = Callable[[list[int]], np.ndarray]  # After each of the tokens.

_FORMATS = ("Q4_0", "Q4_K_M", "Q8_0")
_PIECE, _PIECES = 512, 3  # Of each text.
_QUESTIONS = (
    "Describe how a city gets its drinking water.",
    "Write a long letter to a friend who has moved abroad.",
    "What caused the fall of the Roman Republic?",
    "Give me a recipe for a vegetable soup, step by step.",
    "Explain how vaccines work, in detail.",
    "Plan a week's walking holiday in the mountains.",
)


def beside_llama_cpp(work: Path, size: str) -> Iterator[Row]:
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    with genloop.load(name, precision="fp32", provider="cpu", threads=THREADS) as model:
        texts = _texts(model)
        exact = {text: list(map(_of_genloop(model), pieces)) for text, pieces in texts.items()}

    def measured(label: str, nbytes: int, logits: Logits) -> Row:
        found = {
            text: np.hstack(
                [compare(e, logits(p)) for e, p in zip(exact[text], pieces, strict=True)]
            )
            for text, pieces in texts.items()
        }
        divergence, agreement = np.hstack(list(found.values())).mean(axis=1)
        return {
            "Model": size,
            "Format": label,
            "MB": round(nbytes / 1e6),
            **{f"KL: {text}": f"{values[0].mean():.3f}" for text, values in found.items()},
            "KL": f"{divergence:.3f}",
            "Top-1": f"{agreement:.1%}",
        }

    for precision in ("int4", "int8"):
        with genloop.load(name, precision=precision, provider="cpu", threads=THREADS) as model:
            files = runtime_of(model).package.folder.glob("*.onnx*")
            nbytes = sum(path.stat().st_size for path in files)
            yield measured(f"genloop `{precision}`", nbytes, _of_genloop(model))
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        floats = write_float_gguf(open_checkpoint(name), Path(scratch) / "F16.gguf")
        for kind in _FORMATS:
            path = quantized(floats, kind)
            with _of_llama_cpp(path) as logits:
                yield measured(f"llama.cpp {kind}", path.stat().st_size, logits)


def compare(exact: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    """Two rows: each position's KL(exact || rounded) in nats, and whether the top tokens agree."""
    ours, theirs = _log_softmax(exact), _log_softmax(rounded)
    divergence = (np.exp(ours) * (ours - theirs)).sum(axis=1, dtype=np.float64)
    return np.stack([divergence, exact.argmax(axis=1) == rounded.argmax(axis=1)])


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def _texts(model: genloop.Model) -> dict[str, list[list[int]]]:
    """Pieces of token ids. The chats are sampled from the float32 model itself."""
    options = {"temperature": 1, "seed": 0, "max_new_tokens": _PIECE * _PIECES // len(_QUESTIONS)}
    chats = [
        model.encode(question) + model.generate(question, **options).token_ids
        for question in _QUESTIONS
    ]
    sources = {"prose": _licence(), "code": inspect.getsource(heapq)}
    ids = {name: model.encode(text, raw=True) for name, text in sources.items()}
    starts = range(0, _PIECE * _PIECES, _PIECE)
    return {"chat": chats} | {n: [t[at : at + _PIECE] for at in starts] for n, t in ids.items()}


def _licence() -> str:
    """Python's own, which begins with its history."""
    folder = Path(inspect.__file__).parent
    places = (place / "LICENSE.txt" for place in (folder, folder.parent))
    return next(filter(Path.exists, places)).read_text("utf-8")


def _of_genloop(model: genloop.Model) -> Logits:
    engine = runtime_of(model).engine

    def logits(ids: list[int]) -> np.ndarray:
        sequence = engine.new_sequence()
        sequence.extend(ids)
        try:
            return np.concatenate(list(all_logits(engine, sequence)))
        finally:
            engine.release(sequence)

    return logits


@contextmanager
def _of_llama_cpp(path: Path) -> Iterator[Logits]:
    import llama_cpp as llama

    loading = llama.llama_model_default_params()
    loading.n_gpu_layers = 0
    model = llama.llama_model_load_from_file(str(path).encode(), loading)
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = _PIECE
    settings.n_threads = settings.n_threads_batch = THREADS
    if not (context := model and llama.llama_init_from_model(model, settings)):
        raise SystemExit(f"llama.cpp cannot load {path}")
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    batch = llama.llama_batch_init(_PIECE, 0, 1)

    def logits(ids: list[int]) -> np.ndarray:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        batch.n_tokens = len(ids)
        for at, token in enumerate(ids):
            batch.token[at], batch.pos[at], batch.logits[at] = token, at, True
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        if llama.llama_decode(context, batch):
            raise SystemExit("llama.cpp failed in a step")
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(ids), vocabulary)).copy()

    try:
        yield logits
    finally:
        llama.llama_batch_free(batch)
        llama.llama_free(context)
        llama.llama_model_free(model)


def quantized(floats: Path, kind: str) -> Path:
    """By llama.cpp's own quantiser, with its default choice of type for each tensor."""
    import llama_cpp as llama

    llama.llama_backend_init()
    path, settings = floats.with_stem(kind), llama.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}"), THREADS
    if llama.llama_model_quantize(str(floats).encode(), str(path).encode(), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp cannot quantise {floats}")
    return path


def write_float_gguf(folder: Path, path: Path) -> Path:
    """A Llama checkpoint in float16, with no tokenizer."""
    import gguf

    config, checkpoint = read_json(folder, "config.json"), Checkpoint(folder)
    model, writer = families.read_architecture(config), gguf.GGUFWriter(path, "llama")
    layer = model.layers[0]
    writer.add_block_count(len(model.layers))
    writer.add_context_length(model.context_length)
    writer.add_embedding_length(model.hidden_size)
    writer.add_feed_forward_length(layer.mlp_size)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(layer.kv_heads)
    writer.add_layer_norm_rms_eps(model.norm_epsilon)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(model.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.layers))
    for name, entry in checkpoint.entries.items():
        is_vector = len(entry.shape) == 1
        values = checkpoint.rows(name, 0, 1 if is_vector else entry.shape[0])
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp turns adjacent pairs.
            values = values.reshape(-1, 2, layer.head_size // 2, model.hidden_size).swapaxes(1, 2)
        values = values.reshape(entry.shape).astype(np.float32 if is_vector else np.float16)
        writer.add_tensor(names.get_name(entry.name, try_suffixes=(".weight",)), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
