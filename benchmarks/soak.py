"""Long runs, over which memory must stay flat and answers must stay right."""

import gc
import itertools
import json
import multiprocessing
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil

import costly_clients
import genloop
from genloop.bench.columns import Row

PACKAGE = Path(__file__).parents[1] / "tests" / "data" / "packages" / "edge-split-attention"
# The server's rounds: how many ordinary clients, their requests, and whether costly ones come too.
# A round is long enough for each kind of costly request to come several times.
ROUNDS = [
    (clients, count, has_costly)
    for clients, count, repeats in ((32, 1200, 3), (1, 750, 2))
    for has_costly in (False, True) * repeats
]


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
    """Mixed requests, in rounds without and with another process that sends costly ones.

    Each ordinary answer is checked against the one that it gets alone. Everything is aimed at a
    server that this starts on loopback.
    """
    prompts = [f"request {index} " + "text " * index for index in range(50)]
    with genloop.load(PACKAGE, provider="cpu") as model:
        expected = [model.generate(prompt, max_new_tokens=24).text for prompt in prompts]
    command = [sys.executable, "-m", "genloop", "serve", str(PACKAGE), "--provider", "cpu"]
    command += ["--host", "127.0.0.1", "--port", "0", "--threads", "1", "--body-timeout", "2"]
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        port = int(next(m[1] for line in process.stderr if (m := re.search(r":(\d+)/v1", line))))
        url = f"http://127.0.0.1:{port}/v1"
        client = stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))
        # In processes of their own, so that their work is not timed as the server's.
        spawning = multiprocessing.get_context("spawn")
        others = stack.enter_context(ProcessPoolExecutor(2, spawning))
        manager = stack.enter_context(spawning.Manager())
        numbers, costly_outcomes = itertools.count(), Counter[tuple[str, int]]()

        def timed(number: int) -> tuple[str, float]:
            started = time.perf_counter()
            outcome = _ask(client, number, prompts[number % 50], expected[number % 50])
            return outcome, time.perf_counter() - started

        for clients, count, has_costly in ROUNDS:
            start, is_over = manager.Barrier(3 if has_costly else 2), manager.Event()
            health = others.submit(costly_clients.watch_health, port, process.pid, start, is_over)
            costly = (
                others.submit(costly_clients.send_all, port, start, is_over) if has_costly else None
            )
            try:
                start.wait(120)
                with ThreadPoolExecutor(clients) as pool:
                    answers = list(pool.map(timed, itertools.islice(numbers, count)))
            finally:
                is_over.set()
            sent = costly.result() if costly else Counter()
            costly_outcomes += sent
            outcomes = Counter(outcome for outcome, _ in answers)
            slowest_health, peak_mib = health.result()
            yield {
                "Clients": clients,
                "Requests": count,
                "Costly": sent.total(),
                "Wrong": outcomes["Wrong"],
                "5xx": outcomes["5xx"] + sum(n for (_, code), n in sent.items() if code >= 500),
                "Slowest answer s": max(took for outcome, took in answers if outcome == "Right"),
                "Slowest /health s": slowest_health,
                "Peak MiB": peak_mib,
                "Resident MiB": resident_mib(process.pid),
            }
        for (kind, status), count in sorted(costly_outcomes.items()):
            yield {"Costly request": kind, "Status": status, "Count": count}
        with costly_clients.stalled_upload(port, 1000):
            client.get("/models")  # By now the server has the upload's beginning.
            started = time.perf_counter()
            process.terminate()
            process.wait(60)
            yield {"Seconds from SIGTERM to exit, with half a body": time.perf_counter() - started}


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
