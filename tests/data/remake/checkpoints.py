"""Tiny checkpoints with random weights, scaled so that their output depends on the context."""

import json
import shutil
from pathlib import Path

import configs
import expected
import torch
import transformers
from configs import Config

TOKENIZER = Path(__file__).parent.parent / "checkpoints" / "gemma4-edge"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def remake_checkpoints(output: Path) -> None:
    for name, config in configs.CHECKPOINTS.items():
        write(config, output / "checkpoints" / name)


def remake_families(output: Path) -> None:
    for name, config in configs.FAMILIES.items():
        write(config, output / "families" / name, shard_size="60KB" if name == "llama" else "1GB")
    # This one keeps the spelling of the transformers that made it.
    respelt = output / "families" / "gemma4-text"
    transformers.AutoConfig.from_pretrained(respelt).save_pretrained(respelt)
    _write_ropes(output / "families" / "rope_scalings.json")


def write(config: Config, folder: Path, shard_size: str = "1GB") -> None:
    """A checkpoint, with the tokenizer and transformers' results beside it."""
    write_weights(config, folder, shard_size)
    expected.write(folder, config)


def write_weights(config: Config, folder: Path, shard_size: str = "1GB") -> None:
    folder.mkdir(parents=True)
    for name in TOKENIZER_FILES:
        shutil.copyfile(TOKENIZER / name, folder / name)
    text = json.dumps(config, indent=1) + "\n"
    (folder / "config.json").write_text(text)

    torch.manual_seed(0)
    model_class = getattr(transformers, config["architectures"][0])
    model = model_class(transformers.AutoConfig.from_pretrained(folder))
    # These add 1 to the stored weight of each norm.
    norm_offset = float(config["model_type"].startswith(("gemma2", "gemma3", "qwen3_5")))
    for name, tensor in model.state_dict().items():
        tensor.copy_(_random(name, tensor, norm_offset, "gemma4" in config["model_type"]))
    # Rows near zero never win, so the model produces neither control nor stop tokens.
    model.get_output_embeddings().weight.data[expected.control_ids(folder)] *= 0.2
    model.to(getattr(torch, config["dtype"])).save_pretrained(folder, max_shard_size=shard_size)

    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "config.json").write_text(text)


def _random(name: str, like: torch.Tensor, norm_offset: float, unscaled_scores: bool):
    noise = torch.randn(like.shape)
    if name.endswith("layer_scalar"):
        return 0.9 + 0.1 * torch.rand(like.shape)
    if name.endswith(("_min", "_max")):  # Tight enough to clip many values.
        return (1.5 + 0.2 * noise) * (-1 if name.endswith("_min") else 1)
    if name.endswith("A_log"):  # From heads that forget within a few tokens to some that hardly do.
        return torch.linspace(-5, -1, len(like))
    if name.endswith("linear_attn.norm.weight"):  # The one norm of Qwen3.5 that adds nothing.
        return 1 + 0.15 * noise
    if name.endswith("bias"):
        return 0.2 * noise
    if "embed_tokens" in name or "lm_head" in name or "pos_embedding" in name or "_table" in name:
        return 0.35 * noise
    if like.ndim > 1:
        return noise * like.shape[-1] ** -0.5
    # Random signs in the last norm keep a tied head from repeating its input.
    if name.endswith(("model.norm.weight", "language_model.norm.weight", "embedding_norm.weight")):
        return noise - norm_offset
    level = 0.6 if "post_attention" in name else 1.0
    if "q_norm" in name and unscaled_scores:
        level = 1.5 * like.shape[0] ** -0.5
    return level * (1 + 0.15 * noise) - norm_offset


def _write_ropes(path: Path) -> None:
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    results = {}
    for name, scaling in configs.ROPE_SCALINGS.items():
        config = configs.LLAMA | {"head_dim": 64, "rope_scaling": scaling}
        rope = LlamaRotaryEmbedding(transformers.LlamaConfig(**json.loads(json.dumps(config))))
        results[name] = {
            "config": config,
            "frequencies": rope.inv_freq.tolist(),
            "amplitude": rope.attention_scaling,
        }
    path.write_text(json.dumps(results) + "\n")
