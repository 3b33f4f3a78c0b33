"""Runs one job in a process of its own: a job as JSON in, an outcome or an error as JSON out."""

import json
import re
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from genloop.bench import profile
from genloop.bench.arms import Arm, GenloopArm, OgaArm, clock
from genloop.bench.job import Job, Outcome
from genloop.text.passage import random_prompt, text_prompt
from genloop_models.errors import GenloopError


def measure(job: Job, prompts: list[list[int]] | None) -> tuple[Outcome, list[list[int]]]:
    """`prompts` are those of an earlier job, so that every runtime gets the same ids."""
    started = clock()
    arm: Arm = GenloopArm(job) if job.runtime == "genloop" else OgaArm(job)
    outcome = Outcome([], clock() - started)
    prompts = prompts or _prompts(arm, job)
    texts = [arm.decode(prompt) for prompt in prompts] if arm.decode else []
    for repetition in range(-job.warmup, job.repetitions):
        started, tokenize = clock(), None
        if arm.encode:
            for text in texts:
                arm.encode(text)
            tokenize = clock() - started
        sample, outcome.tokens = arm.run(prompts, tokenize)
        outcome.samples += [sample] if repetition >= 0 else []
    outcome.text = arm.decode(outcome.tokens) if arm.decode else ""
    outcome.peak_host_bytes = peak_resident_bytes()
    if isinstance(arm, GenloopArm):
        outcome.cache_bytes = arm.cache_bytes
        arm.runtime.close()
        if job.profile:
            with tempfile.TemporaryDirectory() as folder:
                short = replace(job, generation_length=min(job.generation_length, 33))
                outcome.profile = profile.decode_steps(GenloopArm(short, f"{folder}/run"), prompts)
    return outcome, prompts


def _prompts(arm: Arm, job: Job) -> list[list[int]]:
    if arm.encode and not job.random_tokens:
        return [text_prompt(arm.encode, job.prompt_length, job.chat_template)] * job.batch_size
    return [random_prompt(arm.vocab_size, job.prompt_length, row) for row in range(job.batch_size)]


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":
        # getrusage would count the parent's peak too.
        match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(match[1]) << 10 if match else int(psutil.Process().memory_info().rss)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(exchange: Path) -> None:
    """Through a file, since runtimes print to standard output."""
    request = json.loads(exchange.read_text("utf-8"))
    job = Job(**request["job"])
    try:
        outcome, prompts = measure(job, request["prompts"])
        reply = {"outcome": asdict(outcome), "prompts": prompts}
    except (GenloopError, RuntimeError, OSError) as error:
        reply = {"error": str(error) if job.runtime == "genloop" else f"onnxruntime-genai: {error}"}
    exchange.write_text(json.dumps(reply), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
