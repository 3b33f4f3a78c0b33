"""What genloop's own features cost and save, against genloop without them."""

import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import genloop
import peers
import workloads
from genloop.api.model import runtime_of
from genloop.bench.columns import Row
from genloop.text.passage import PASSAGE, random_prompt

_CODE = """def mean(values):
    total = 0
    for value in values:
        total += value
    if not values:
        raise ValueError("no values were given")
    return total / len(values)
"""
_MISSPELT = PASSAGE.replace("harbour", "harbuor").replace("winter", "wintr")
_TASKS = {
    "Quoting": [f"Repeat this text word for word:\n\n{PASSAGE}"],
    "Editing prose": [
        f"Correct the spelling mistakes in this text, and change nothing else:\n\n{_MISSPELT}"
    ],
    "Editing code": [
        f"Rename the function to average, and change nothing else:\n\n```python\n{_CODE}```"
    ],
    "Free chat": [
        "Why is the sky blue?",
        "Write a short story about a cat.",
        "How do I make good coffee?",
    ],
}


def speculation(work: Path) -> Iterator[Row]:
    with genloop.load(provider="cpu", prefix_cache_bytes=0) as model:
        for task, prompts in _TASKS.items():
            rates: dict[str | None, list[float]] = {None: [], "ngram": []}
            for turn in range(10):
                for way in list(rates)[:: -1 if turn % 2 else 1]:
                    results = [
                        model.generate(p, max_new_tokens=128, speculate=way) for p in prompts
                    ]
                    rates[way].append(
                        statistics.harmonic_mean(r.timings.decode_tokens_per_s for r in results)
                    )
            plain, drafted = (statistics.median(found) for found in rates.values())
            yield {
                "Task": task,
                "Tokens/s": plain,
                "With n-grams": drafted,
                "Ratio": drafted / plain,
            }


def precisions(work: Path) -> Iterator[Row]:
    """Perplexity is over the first 8 pieces of 512 tokens of Python's own help topics."""
    sources = {name: (genloop.DEFAULT_MODEL, name) for name in ("fp32", "fp16", "int8", "int4")}
    sources["OGA's int4"] = (workloads.oga_int4_export(work), None)
    text = "\n".join(topics[name] for name in sorted(topics))[:40_000]
    for name, (source, precision) in sources.items():
        with genloop.load(source, precision=precision, provider="cpu") as model:
            ids, folder = model.encode(text, raw=True), runtime_of(model).package.folder
            logprobs = [
                p
                for first in range(0, 4096, 512)
                for p in model.score(ids[first : first + 512]).logprobs
            ]
        shape = {"prompt_length": 128, "generation_length": 64, "repetitions": 8, "warmup": 1}
        (speed,) = peers.measure({name: ("genloop", folder)}, "cpu", **shape)
        yield {
            "Precision": name,
            "MiB": sum(path.stat().st_size for path in folder.glob("*.onnx*")) / 2**20,
            "Decode, tokens/s": 1000 / speed["ms/step"],
            "Prefill, tokens/s": 128 / speed["First token, s"],
            "Perplexity": math.exp(-statistics.fmean(logprobs)),
        }


def prefix_reuse(work: Path) -> Iterator[Row]:
    with genloop.load(workloads.workload("cpu-attention", work), provider="cpu") as model:
        first = random_prompt(model.vocab_size, 4096, seed=0)
        second = first[:4000] + random_prompt(model.vocab_size, 96, seed=1)
        for name, prompt in (("Cold", first), ("Sharing 4,000 tokens", second)):
            result = model.generate(prompt, max_new_tokens=64, ignore_eos=True)
            yield {
                "Prompt": name,
                "Reused": result.usage.cached_tokens,
                "First token, s": result.timings.first_token_s,
            }


def prefill_growth(work: Path) -> Iterator[Row]:
    """Full layers alone may make time grow faster than the length, and memory grow at all."""
    folder = workloads.workload("cpu-attention", work)
    for length in (2048, 20_480):
        (found,) = peers.measure(
            {"genloop": ("genloop", folder)}, "cpu", prompt_length=length, generation_length=2
        )
        yield {key: found[key] for key in ("Tokens", "First token, s", "Peak GiB")}


def valid_json(work: Path) -> Iterator[Row]:
    import pydantic

    class Person(pydantic.BaseModel, extra="forbid"):
        name: str
        age: int
        hobbies: list[str]

    with genloop.load(provider="cpu") as model:
        seeds, prompt = [{"seed": seed} for seed in range(100)], "Describe a person as JSON."
        results = model.generate_batch(
            [prompt] * 100, seeds, json_schema=Person, temperature=1, max_new_tokens=400
        )
    finished = [result.text for result in results if result.finish_reason == "stop"]
    valid = [Person.model_validate(json.loads(text)) for text in finished]
    yield {"Samples": len(results), "Finished": len(finished), "Valid": len(valid)}
