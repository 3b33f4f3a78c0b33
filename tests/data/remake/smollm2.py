"""What transformers generates with the default model."""

import json
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 48
CHATS = {
    "question": [{"role": "user", "content": "Why is the sky blue?"}],
    "system": [
        {"role": "system", "content": "You are a patient programming teacher."},
        {"role": "user", "content": "Write a Python function that reverses a string."},
    ],
    "turns": [
        {"role": "user", "content": "I am planning a trip to 東京 in spring."},
        {"role": "assistant", "content": "That is a good season. How can I help?"},
        {"role": "user", "content": "Describe three cafés or parks that I should visit."},
    ],
}


@torch.no_grad()
def remake(output: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="eager"
    )
    cases = []
    for name, messages in CHATS.items():
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        prompt = tokenizer(text, add_special_tokens=False).input_ids
        result = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.int64),
            max_new_tokens=TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        generated = result.sequences[0, len(prompt) :].tolist()
        assert len(generated) == TOKENS, f"{name} stopped after {len(generated)} tokens"
        best, second = torch.cat(result.logits).topk(2).values.T
        cases.append(
            {
                "name": name,
                "messages": messages,
                "prompt_text": text,
                "prompt_ids": prompt,
                "generated_ids": generated,
                "generated_text": tokenizer.decode(generated),
                "min_top2_margin": round((best - second).min().item(), 4),
            }
        )
    reference = f"transformers {transformers.__version__}, float32, eager"
    path = output / "families" / "smollm2_greedy.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"reference": reference, "model": MODEL, "cases": cases}
    path.write_text(json.dumps(content, ensure_ascii=False) + "\n", encoding="utf-8")
