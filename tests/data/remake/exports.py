"""Tiny ONNX packages, written by other people's exporters from our checkpoints."""

import contextlib
import dataclasses
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import checkpoints
import configs
from configs import EDGE, SILU_MOE, TOWER, Config, alone, layers, wrapped

Exporter = Callable[[Path, Path], None]  # From a checkpoint's folder to a package's.


def mobius(
    checkpoint: Path, output: Path, provider: str, dtype: str = "f32", static_rows: int = 0
) -> None:
    """The provider `default` gives `Attention`; `cpu` and `cuda` give GroupQueryAttention."""
    import mobius
    from mobius.integrations.ort_genai import write_ort_genai_config
    from mobius.tasks import Gemma4TextCausalLMTask

    # Its fused MoE node disagrees with transformers.
    unfused = dataclasses.replace(
        mobius.get_ep(provider), name=f"{provider}-unfused", supports_fused_moe=False
    )
    with contextlib.suppress(ValueError):  # An earlier export has registered it.
        mobius.register_ep(unfused)
    task = (
        Gemma4TextCausalLMTask(static_cache=True, max_seq_len=static_rows) if static_rows else None
    )
    with contextlib.chdir(checkpoint.parent):  # It takes only a short relative name for a folder.
        package = mobius.build(checkpoint.name, task, dtype=dtype, execution_provider=unfused.name)
        package.save(str(output))
        write_ort_genai_config(package, str(output), hf_model_id=checkpoint.name)


def oga(checkpoint: Path, output: Path, options: tuple[str, ...] = ()) -> None:
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    command += ["-i", str(checkpoint), "-o", str(output), "-c", str(checkpoint.parent / "cache")]
    subprocess.run([*command, "--extra_options", "hf_token=false", *options], check=True)


def optimum(checkpoint: Path, output: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(str(checkpoint), output, task="text-generation-with-past")


_attention, _gqa = partial(mobius, provider="default"), partial(mobius, provider="cpu")
_unwindowed_oga = partial(oga, options=("windowed_kv_cache=false",))

PACKAGES: dict[str, tuple[Config, Exporter]] = {
    "moe-attention": (alone(SILU_MOE), _attention),
    "moe-gqa": (alone(SILU_MOE), _gqa),
    "moe-static-attention": (alone(SILU_MOE), partial(_attention, static_rows=256)),
    "moe-static-gqa": (alone(SILU_MOE), partial(_gqa, static_rows=256)),
    "moe-split-attention": (wrapped(SILU_MOE, TOWER), _attention),
    "edge-split-attention": (wrapped(EDGE, TOWER), _attention),
    "edge-split-gqa": (wrapped(EDGE, TOWER), _gqa),
    "dense-oga-windowed": (wrapped(configs.DENSE, None), oga),
    "gemma2-oga-gqa": (configs.GEMMA2, _unwindowed_oga),
}

_SHORT_MOE = SILU_MOE | layers("SSF") | {"num_experts": 3}
_SHORT_EDGE = EDGE | layers("SFSSF") | {"num_kv_shared_layers": 2}
HALF_PRECISION: dict[str, tuple[Config, Exporter]] = {
    "fp16-moe-attention": (alone(_SHORT_MOE), partial(_attention, dtype="f16")),
    "fp16-edge-gqa": (wrapped(_SHORT_EDGE, TOWER), partial(mobius, provider="cuda", dtype="f16")),
}

_WIDE = {"hidden_size": 96, "num_attention_heads": 6, "head_dim": 32, "global_head_dim": 64}
_OTHER_MOE = SILU_MOE | _WIDE | layers("FSSFSF") | {"sliding_window": 7, "num_key_value_heads": 3}
_OTHER_EDGE = EDGE | layers("SFSFSSF") | {"sliding_window": 33, "num_key_value_heads": 2}
# The builder rounds the root of the hidden size to two decimals, so that size must be a square.
_OTHER_DENSE = configs.DENSE | _WIDE | layers("SFSSF") | {"sliding_window": 24, "hidden_size": 144}
_OTHER_GEMMA2 = configs.GEMMA2 | layers("SFSFSF") | {"sliding_window": 9, "num_key_value_heads": 1}
# The same forms with other windows, sizes, layer patterns and types. These are not committed.
VARIANTS: dict[str, tuple[Config, Exporter]] = {
    "moe-attention-w7": (alone(_OTHER_MOE), _attention),
    "moe-gqa-w7": (alone(_OTHER_MOE), _gqa),
    "moe-static-gqa-w7": (alone(_OTHER_MOE), partial(_gqa, static_rows=128)),
    "moe-split-attention-w9": (wrapped(SILU_MOE | {"sliding_window": 9}, TOWER), _attention),
    "edge-attention-w33": (alone(_OTHER_EDGE), _attention),
    "edge-gqa-w33": (alone(_OTHER_EDGE), _gqa),
    "edge-split-gqa-w33": (wrapped(_OTHER_EDGE, TOWER), _gqa),
    "dense-oga-windowed-w24": (wrapped(_OTHER_DENSE, None), oga),
    "gemma2-oga-gqa-w9": (_OTHER_GEMMA2, _unwindowed_oga),
    "gemma2-oga-windowed-w9": (_OTHER_GEMMA2, oga),
    "bf16-moe-attention": (alone(_SHORT_MOE), partial(_attention, dtype="bf16")),
    "bf16-edge-gqa": (wrapped(_SHORT_EDGE, TOWER), partial(mobius, provider="cuda", dtype="bf16")),
}

OPTIMUM: dict[str, tuple[Config, Exporter]] = {"llama-optimum": (configs.LLAMA, optimum)}


def remake(packages: dict[str, tuple[Config, Exporter]], output: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        made: dict[str, Path] = {}
        for name, (config, export) in packages.items():
            checkpoint = made.setdefault(json.dumps(config), Path(scratch, f"tiny{len(made)}"))
            if not checkpoint.exists():
                checkpoints.write(config, checkpoint)
            package = output / name
            package.mkdir(parents=True)
            export(checkpoint, package)
            for file in (*checkpoints.TOKENIZER_FILES, "expected.json", "expected.npz"):
                shutil.copyfile(checkpoint / file, package / file)
            for graph in package.rglob("*.onnx"):
                _strip_debug_notes(graph)


def _strip_debug_notes(path: Path) -> None:
    """They are most of a tiny graph's size, and hold paths of the machine that made it."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    model.graph.name = "main"
    for item in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    path.write_bytes(model.SerializeToString())
