"""`expected.json` and `expected.npz`: what transformers computes from a tiny checkpoint."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import configs
import numpy as np
import torch
import transformers
from configs import Config

STEPS = 48
MIN_MARGIN = 0.01  # Between the two best logits, so that rounding cannot change a token.
_ATTEMPTS = 200
_BOS = 2
_IMAGE_TOKENS_ACROSS, _IMAGE_TOKENS_DOWN = 3, 2
_WORDS = ("keep", "it", "tell", "text", "the", "short", "model", "answer")

Case = dict[str, Any]
Pixels = dict[str, torch.Tensor]


def control_ids(folder: Path) -> list[int]:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    return [token["id"] for token in tokenizer["added_tokens"]]


@torch.no_grad()
def write(folder: Path, config: Config) -> None:
    text_config = config.get("text_config", config)
    window = text_config.get("sliding_window")
    model = load(folder, config)
    neighbours = [load(folder, config, window + change) for change in (-1, 1)] if window else []
    controls = set(control_ids(folder))
    cases, arrays = [], {}
    for name, draw in _prompts(folder, config, controls).items():
        pixels = random_pixels(config["vision_config"]) if name == "image" else {}
        case, logits = _find_case(model, draw, pixels, controls)
        arrays |= {f"{name}.prompt_logits": logits[0], f"{name}.last_logits": logits[-1]}
        if neighbours:
            fed = case["prompt_ids"] + case["generated_ids"][:-1]
            shifts = (
                (_logits(other, fed, pixels) - logits[-1]).abs().max() for other in neighbours
            )
            case["window_off_by_one_shift"] = round(min(shifts).item(), 3)
        if pixels:
            features = model.model.get_image_features(**pixels, return_dict=True).pooler_output
            arrays |= {
                "image.pixel_values": pixels["pixel_values"],
                "image.pixel_position_ids": pixels["image_position_ids"],
                "image.image_features": features[0] if isinstance(features, tuple) else features,
            }
        cases.append({"name": name, **case})
    reference = f"transformers {transformers.__version__}, float32, eager"
    content = {"reference": reference, "text_config": text_config, "cases": cases}
    text = json.dumps(content, ensure_ascii=False) + "\n"
    (folder / "expected.json").write_text(text, encoding="utf-8")
    np.savez(folder / "expected.npz", **{key: array.numpy() for key, array in arrays.items()})


def load(folder: Path, config: Config, window: int | None = None):
    settings = json.loads(json.dumps(config))
    if window:
        settings.get("text_config", settings)["sliding_window"] = window
    return getattr(transformers, config["architectures"][0]).from_pretrained(
        folder,
        config=transformers.AutoConfig.for_model(**settings),
        dtype=torch.float32,
        attn_implementation="eager",
    )


def _prompts(folder: Path, config: Config, controls: set[int]) -> dict[str, Callable[[], Case]]:
    """For each case, a function that draws a new candidate."""
    chance = random.Random(0)
    text_config = config.get("text_config", config)
    ordinary = sorted(set(range(text_config["vocab_size"])) - controls)

    def tokens(count: int) -> list[int]:
        return chance.choices(ordinary, k=count)

    def plain(length: int) -> Callable[[], Case]:
        return lambda: {"prompt_ids": [_BOS, *tokens(length - 1)]}

    def chat() -> Case:
        question = f"Café 日本: {' '.join(chance.choices(_WORDS, k=4))}?"
        messages = [
            {"role": "system", "content": "Answer briefly."},
            {"role": "user", "content": question},
        ]
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"),
            bos_token="<bos>",
            chat_template=(folder / "chat_template.jinja").read_text(encoding="utf-8"),
        )
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        ids = tokenizer(text, add_special_tokens=False).input_ids
        return {"messages": messages, "prompt_text": text, "prompt_ids": ids}

    def image() -> Case:
        placeholders = [configs.IMAGE] * (_IMAGE_TOKENS_ACROSS * _IMAGE_TOKENS_DOWN)
        picture = [configs.BEGIN_IMAGE, *placeholders, configs.END_IMAGE]
        return {"prompt_ids": [_BOS, *tokens(4), *picture, *tokens(8)]}

    window = text_config.get("sliding_window")
    if not window:
        return {"short": plain(5), "long": plain(80)}
    return {
        "short": plain(5),
        "window": plain(window),
        "window_plus_1": plain(window + 1),
        "window_x5": plain(5 * window),
        "chat": chat,
        **({"image": image} if config.get("vision_config") else {}),
    }


def random_pixels(vision: Config) -> Pixels:
    """Random patches in reading order. The 12B model takes a token's patches as one."""
    pooling, side = vision["pooling_kernel_size"], vision["patch_size"]
    if "unified" in vision["model_type"]:
        pooling, side = 1, side * pooling
    across, down = _IMAGE_TOKENS_ACROSS * pooling, _IMAGE_TOKENS_DOWN * pooling
    positions = [[x, y] for y in range(down) for x in range(across)]
    chance = torch.Generator().manual_seed(0)
    return {
        "pixel_values": torch.rand(1, len(positions), 3 * side**2, generator=chance),
        "image_position_ids": torch.tensor([positions]),
    }


def _logits(model, ids: list[int], pixels: Pixels) -> torch.Tensor:
    """The last position's, computed from the start so that no cache is involved."""
    batch = torch.tensor([ids])
    kinds = {"mm_token_type_ids": (batch == configs.IMAGE).long()} if pixels else {}
    return model(input_ids=batch, **pixels, **kinds).logits[0, -1]


def _find_case(model, draw, pixels: Pixels, controls: set[int]) -> tuple[Case, list[torch.Tensor]]:
    for _ in range(_ATTEMPTS):
        case, generated, logits, margins = draw(), [], [], []
        while len(generated) < STEPS:
            logits.append(_logits(model, case["prompt_ids"] + generated, pixels))
            (best, second), (token, _) = (part.tolist() for part in logits[-1].topk(2))
            if best - second < MIN_MARGIN or token in controls:
                break
            generated.append(token)
            margins.append(best - second)
        else:
            found = {"generated_ids": generated, "min_top2_margin": round(min(margins), 4)}
            return case | found, logits
    raise RuntimeError(f"None of {_ATTEMPTS} prompts gave {STEPS} clear, ordinary tokens.")
