"""Checkpoints of unusual audio sizes, with transformers' results for an image between two clips."""

import json
import shutil
import wave
from pathlib import Path

import checkpoints
import configs
import expected
import numpy as np
import torch
import transformers
from configs import Config

CLIPS = Path(__file__).parent.parent / "audio"
STEPS = 24

_TEXT = {"hidden_size": 32, "intermediate_size": 32, "dtype": "bfloat16"} | configs.layers("SF")
# No size or setting of its encoder is the published one, and its rows see later ones too.
_CONFORMER = configs.wrapped(configs.EDGE | _TEXT | {"num_kv_shared_layers": 0}, configs.TOWER) | {
    "audio_config": {
        "model_type": "gemma4_audio",
        "hidden_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "hidden_act": "gelu",
        "subsampling_conv_channels": [16, 6],
        "conv_kernel_size": 4,
        "residual_weight": 0.7,
        "attention_chunk_size": 2,
        "attention_context_left": 8,
        "attention_context_right": 4,
        "attention_logit_cap": 3.0,
        "use_clipped_linears": False,
        "rms_norm_eps": 0.01,
        "gradient_clipping": 2.0,
        "output_proj_dims": 20,
    }
}
# Its images attend both ways, as 12B's do, and its clips must not.
_UNIFIED = configs.wrapped(
    configs.DENSE | _TEXT, configs.FAMILIES["gemma4-unified"]["vision_config"]
) | {"audio_config": {"model_type": "gemma4_unified_audio", "audio_embed_dim": 480}}


def remake(output: Path) -> None:
    mel = transformers.Gemma4AudioFeatureExtractor(
        feature_size=16, min_frequency=60.0, max_frequency=7000.0, mel_floor=0.01
    )
    rows = transformers.Gemma4UnifiedAudioFeatureExtractor(480, audio_samples_per_token=480)
    write(_CONFORMER, mel, output / "audio" / "mixed-conformer")
    write(_UNIFIED, rows, output / "audio" / "mixed-unified")


@torch.no_grad()
def write(config: Config, extractor, folder: Path) -> None:
    checkpoints.write_weights(config, folder)
    shutil.copyfile(CLIPS / "edge" / "chat_template.jinja", folder / "chat_template.jinja")
    settings = {"feature_extractor": json.loads(extractor.to_json_string())}
    (folder / "processor_config.json").write_text(json.dumps(settings, indent=1) + "\n")
    model = expected.load(folder, config)

    names = ["a.wav", "b.wav"]
    sound = dict(extractor([_samples(CLIPS / name) for name in names], return_tensors="pt"))
    encoded = model.model.get_audio_features(**sound, return_dict=True)
    counts = encoded.attention_mask.sum(1).tolist()
    first, second = ([configs.BEGIN_AUDIO, *[configs.AUDIO] * n, configs.END_AUDIO] for n in counts)
    picture = [configs.BEGIN_IMAGE, *[configs.IMAGE] * 6, configs.END_IMAGE]
    prompt = [2, 200, *first, *picture, 300, *second, 210, 220]
    pixels = expected.random_pixels(config["vision_config"])

    ids, logits = list(prompt), []
    for _ in range(STEPS):
        batch = torch.tensor([ids])
        kinds = (batch == configs.IMAGE) + 3 * (batch == configs.AUDIO)
        result = model(input_ids=batch, mm_token_type_ids=kinds, **pixels, **sound)
        logits.append(result.logits[0, -1])
        ids.append(int(logits[-1].argmax()))
    margin = min(float(row.topk(2).values.diff().abs()) for row in logits)
    case = {"name": "mixed", "prompt_ids": prompt, "generated_ids": ids[len(prompt) :]}
    case |= {"min_top2_margin": round(margin, 4), "audio": names, "audio_tokens": counts}
    reference = f"transformers {transformers.__version__}, float32, eager"
    content = {"reference": reference, "cases": [case]}
    (folder / "expected.json").write_text(json.dumps(content) + "\n")
    arrays = {
        "mixed.prompt_logits": logits[0],
        "mixed.last_logits": logits[-1],
        "mixed.pixel_values": pixels["pixel_values"],
        "mixed.pixel_position_ids": pixels["image_position_ids"],
        "a.audio_features": encoded.pooler_output[0, : counts[0]],
        "b.audio_features": encoded.pooler_output[1, : counts[1]],
    }
    np.savez(folder / "expected.npz", **{key: array.numpy() for key, array in arrays.items()})


def _samples(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768
