"""Long runs, over which memory must stay flat and answers must stay right."""

import gc
import json
import random
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

import genloop
from genloop.bench.columns import Row

PACKAGE = Path(__file__).parents[1] / "tests" / "data" / "packages" / "edge-split-attention"


def resident_mib(process_id: int | None = None) -> float:
    gc.collect()
    return psutil.Process(process_id).memory_info().rss / 2**20


def chats(work: Path) -> Iterator[Row]:
    dice, tokens = random.Random(0), 0
    with genloop.load(PACKAGE, provider="cpu") as model:
        open_chats, generator = (
            [model.chat(trim=True) for _ in range(6)],
            model.generator(ignore_eos=True),
        )
        for goal in range(10_000, 50_001, 10_000):
            while tokens < goal:
                chat, options = (
                    dice.choice(open_chats),
                    {"temperature": 1, "seed": tokens, "max_new_tokens": 80},
                )
                with chat.stream(f"turn {tokens}", **options) as stream:
                    tokens += len(list(zip(range(dice.randrange(5, 120)), stream, strict=False)))
                if dice.random() < 0.25:
                    del chat.messages[-2:]
                if dice.random() < 0.1:
                    open_chats[open_chats.index(chat)] = model.chat(trim=True)
                generator.rewind(dice.randrange(len(generator.tokens) + 1))
                generator.append([dice.randrange(110, 500) for _ in range(dice.randrange(1, 150))])
            yield {"Tokens": goal, "Resident MiB": resident_mib()}


def loads(work: Path) -> Iterator[Row]:
    for count in range(1, 201):
        with genloop.load(PACKAGE, provider="cpu") as model:
            model.generate("hello", max_new_tokens=4)
        if count % 40 == 0:
            yield {"Loads": count, "Resident MiB": resident_mib()}


def server(work: Path) -> Iterator[Row]:
    """Mixed requests from 32 clients, each answer checked against the one it gets alone."""
    prompts = [f"request {index} " + "text " * index for index in range(50)]
    with genloop.load(PACKAGE, provider="cpu") as model:
        expected = [model.generate(prompt, max_new_tokens=24).text for prompt in prompts]
    command = [
        sys.executable,
        "-m",
        "genloop",
        "serve",
        "-m",
        str(PACKAGE),
        "--port",
        "0",
        "--threads",
        "1",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        url = next(m[0] for line in process.stderr if (m := re.search(r"http://\S+", line)))
        outcomes: Counter[str] = Counter()
        with (
            httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
            ThreadPoolExecutor(32) as pool,
        ):
            try:
                for first in range(0, 2000, 400):
                    jobs = (
                        (client, n, prompts[n % 50], expected[n % 50])
                        for n in range(first, first + 400)
                    )
                    outcomes.update(pool.map(lambda job: _ask(*job), jobs))
                    counts = {
                        name: outcomes[name]
                        for name in ("Right", "Refused", "Left", "Wrong", "5xx")
                    }
                    yield {
                        "Requests": first + 400,
                        **counts,
                        "Resident MiB": resident_mib(process.pid),
                    }
            finally:
                process.terminate()


def _ask(client: httpx.Client, number: int, prompt: str, expected: str) -> str:
    kind = random.Random(number).choice(["whole"] * 4 + ["stream"] * 4 + ["leave", "bad"])
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": 24,
        "stream": kind != "whole",
    }
    body |= {"max_tokens": 1500, "ignore_eos": True} if kind == "leave" else {}
    content = json.dumps(body)[: -9 if kind == "bad" else None]
    with client.stream("POST", "/chat/completions", content=content) as response:
        if response.status_code >= 500:
            return "5xx"
        if kind == "bad":
            return "Refused" if response.status_code == 400 else "Wrong"
        if kind == "leave":
            return "Left"
        if kind == "whole":
            text = json.loads(response.read())["choices"][0]["message"]["content"]
        else:
            events = (
                json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")
            )
            text = "".join(event["choices"][0]["delta"]["content"] for event in events)
    return "Right" if text == expected else "Wrong"
