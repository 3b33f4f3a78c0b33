"""A checkpoint that compressed-tensors quantised as Google's `qat-w4a16-ct` releases are."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

DATA = Path(__file__).parent.parent
_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
_IGNORED = ("lm_head", "re:.*vision.*", "re:.*audio.*", "re:.*router.*")


def remake(output: Path) -> None:
    write(DATA / "families" / "gemma4-text", output / "compressed")


@torch.no_grad()
def write(base: Path, folder: Path, dtype=torch.bfloat16, ignored=_IGNORED, **weights) -> None:
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(base).architectures[0])
    model, weights = kind.from_pretrained(base, dtype=dtype), _WEIGHTS | weights
    size = weights["group_size"]
    uneven = [name for name, m in model.named_modules() if getattr(m, "in_features", 0) % size]
    for name, tensor in model.named_parameters():
        # The library leaves these in floats. Google's were trained on a grid, and are still on it.
        if ("embed_tokens" in name or ".experts." in name) and tensor.shape[-1] % 32 == 0:
            parts = tensor.unflatten(-1, (-1, 32))
            steps = 2 ** (parts.abs().amax(-1, keepdim=True) / 7).log2().ceil()
            parts.copy_((parts / steps).round() * steps)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = QuantizationConfig(config_groups=groups, ignore=[*ignored, *uneven])
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            parts = module.weight.unflatten(1, (-1, size))
            scales, _ = calculate_qparams(parts.amin(2), parts.amax(2), scheme.weights)
            module.weight_scale.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)

    torch.manual_seed(0)
    ids = torch.randint(110, 500, (1, 40))
    saved = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    logits = saved(input_ids=ids).logits[0, -1]
    cases = [{"name": "long", "prompt_ids": ids[0].tolist()}]
    content = {"reference": f"transformers {transformers.__version__}", "cases": cases}
    (folder / "expected.json").write_text(json.dumps(content) + "\n")
    np.savez(folder / "expected.npz", **{"long.prompt_logits": logits.numpy()})
