"""LoRA adapters with random weights for the committed checkpoints, and PEFT's logits with them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

DATA = Path(__file__).parent.parent
# Each adapter's base, and its settings.
ADAPTERS = {
    "edge-dora": (
        "checkpoints/gemma4-edge",
        {
            "target_modules": r".*language_model.*\.(k_proj|per_layer_(input_gate|model_.*))",
            "use_dora": True,
        },
    ),
    "edge-tables": (
        "checkpoints/gemma4-edge",
        {
            "target_modules": ["embed_tokens", "embed_tokens_per_layer", "lm_head"],
            "modules_to_save": ["per_layer_projection_norm"],
        },
    ),
    "moe-experts": (
        "checkpoints/gemma4-moe",
        {
            "target_modules": ["router.proj"],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            "rank_pattern": {"experts.down_proj": 1},
            "alpha_pattern": {r"^model\.language_model\.layers\.[12]\..*": 7},
        },
    ),
}


def remake(output: Path) -> None:
    for name, (base, settings) in ADAPTERS.items():
        write(DATA / base, settings, output / "adapters" / name)


@torch.no_grad()
def write(base: Path, settings: dict, folder: Path, saves_tables: bool | str = False) -> None:
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 2, "lora_alpha": 3} | settings)
    trained = peft.get_peft_model(_load(base), config)
    for tensor in trained.parameters():
        if tensor.requires_grad:
            tensor += 0.1 * torch.randn(tensor.shape)
    trained.peft_config["default"].base_model_name_or_path = base.name
    trained.save_pretrained(folder, save_embedding_layers=saves_tables)
    (folder / "README.md").unlink()

    ids = torch.randint(110, 500, (1, 40))
    logits = peft.PeftModel.from_pretrained(_load(base), folder)(input_ids=ids).logits[0, -1]
    shift = (logits - _load(base)(input_ids=ids).logits[0, -1]).abs().max()
    case = {"name": "long", "prompt_ids": ids[0].tolist(), "adapter_shift": round(shift.item(), 3)}
    versions = {"reference": f"transformers {transformers.__version__}", "peft": peft.__version__}
    content = versions | {"base": base.name, "cases": [case]}
    (folder / "expected.json").write_text(json.dumps(content) + "\n")
    np.savez(folder / "expected.npz", **{"long.prompt_logits": logits.numpy()})


def _load(base: Path):
    kind = transformers.AutoConfig.from_pretrained(base).architectures[0]
    return getattr(transformers, kind).from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager"
    )
