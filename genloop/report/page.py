"""Renders a report as Markdown.

The only input is the redacted JSON report, so the Markdown cannot reveal anything that was
redacted.
"""

import re
from collections.abc import Iterator
from typing import Any

from genloop.bench import markdown
from genloop.bench.tables import format_cell
from genloop.report.diagnosis import fused_kernel_lines
from genloop_models.errors import format_bytes

JsonObject = dict[str, Any]

# Matches the start of every report.md, which tells it from a user's own file of that name.
HEADER_PATTERN = re.compile(rb"# genloop report\s+.*, on [\d\\-]+\.\s+\| *Part *\|")

_HEADINGS = {
    "doctor": "Machine",
    "load": "Model",
    "verify": "Accuracy against the CPU",
    "compile": "EPContext export",
    "reload": "EPContext import",
    "text": "Text speed",
    "other kernels": "Text speed on the other kernels",
    "images": "Image speed",
}
_SPEED_COLUMNS = {
    "Prompt": "prompt_length",
    "Image tokens": "image_tokens",
    "New": "tokens_generated",
    "First token, ms": "time_to_first_token_ms",
    "Encoder, ms": "vision_encoder_ms",
    "Prefill, tokens/s": "prompt_processing_throughput_tps",
    "Decode, tokens/s": "token_generation_throughput_tps",
    "First use, ms": "first_use_time_to_first_token_ms",
    "Load, s": "load_time_s",
    "Host, GiB": "peak_cpu_memory_gb",
    "GPU, GiB": "peak_gpu_memory_gb",
}


def render(report: JsonObject) -> str:
    """Return the Markdown page for a report's JSON."""
    parts = report["parts"]
    overview = [["Part", "Result", "Seconds", "Why"]]
    for name, part in parts.items():
        seconds = "" if part["seconds"] is None else f"{part['seconds']:.0f}"
        overview.append([name, part["status"], seconds, part["reason"] or ""])
    blocks = [
        "# genloop report\n",
        f"{markdown.escape(report['model'])}, on {markdown.escape(report['started'][:10])}.\n",
        markdown.table(overview, right_aligned=[2]),
    ]
    if report["load"]:
        arguments = ", ".join(f"{name}={value}" for name, value in report["load"].items())
        blocks.append(f"Load arguments: {markdown.escape(arguments)}\n")
    for name, part in parts.items():
        if body := list(_render_part(name, part)):
            blocks += [f"## {_HEADINGS[name]}\n", *body]
    return "\n".join(blocks)


def _render_part(name: str, part: JsonObject) -> Iterator[str]:
    """Yield the Markdown section for one part (step) of `genloop report`, such as "verify"."""
    if part["result"]:
        yield from _RENDERERS[name](part["result"])
    if part["records"]:
        yield from _render_speeds(part["records"])
    if part["warnings"]:
        yield markdown.bullets(f"Warning: {message}" for message in part["warnings"])
    if part["logs"] and part["status"] == "failed":
        yield "What it printed:\n"
        yield markdown.code_block("\n\n".join(dict.fromkeys(part["logs"])))


def _facts_table(facts: JsonObject) -> str:
    """Format names and values as a two-column table, leaving out the empty values."""
    known = ([name, value] for name, value in facts.items() if value not in (None, ""))
    return markdown.table([["", ""], *known])


def _render_machine(result: JsonObject) -> Iterator[str]:
    facts = {"Platform": result["platform"], "Python": result["python"], **result["packages"]}
    for provider in result["providers"]:
        devices = "; ".join(device["description"] for device in provider["devices"])
        facts[f"Provider {provider['name']}"] = devices or provider["error"].split(" Install:")[0]
    yield _facts_table(facts | {"HIP runtime": result["hip_runtime"], "ROCTx": result["roctx"]})
    every = (device for provider in result["providers"] for device in provider["devices"])
    if lines := [line for device in every for line in fused_kernel_lines(device)]:
        yield markdown.bullets(f"Fused kernels, before this report: {line}." for line in lines)


def _render_model(result: JsonObject) -> Iterator[str]:
    yield _facts_table(
        {
            "Family": result["family"],
            "Precision": result["precision"],
            "Context": format_cell(result["context_length"]),
            "SHA-256": result["model_sha256"],
            "Device": result["device"],
            "CPU": f"{result['host']['cpu']}, {result['host']['cores']} cores",
            "Library": result["library"],
            "Library's SHA-256": result["library_sha256"],
            **{f"SHA-256 of {name}": digest for name, digest in result["libraries_beside"].items()},
            **result["environment"],
            "First load, with any download and conversion": f"{result['first_load_s']:.1f} s",
        }
    )


def _render_accuracy(result: JsonObject) -> Iterator[str]:
    if "fused_decode" in result:
        facts = {
            "Decoding": "fused kernels" if result["fused_decode"] else "the provider's kernels"
        }
        verdict = result["verdict"] or {}
        yield _facts_table(facts | {"The fused kernels' trial": verdict.get("summary")})
    rows = [["Path", "Positions", "L2", "Relative L2", "Limit", "Top-1 agreement", "Result"]]
    for path, check in result["checks"].items():
        if "error" in check:
            rows.append([path, *[""] * 5, f"failed. {check['error']}"])
            continue
        figures = (format_cell(check[key]) for key in ("positions", "l2", "relative_l2", "limit"))
        outcome = "passed" if check["passes"] else "failed"
        rows.append([path, *figures, f"{check['top1_agreement']:.1%}", outcome])
        if check["features_l2"] is not None:
            error, limit = check["features_l2"], check["limit"]
            outcome = "passed" if error <= limit else "failed"
            encoder = "audio encoder" if path == "audio" else "vision encoder"
            rows.append([encoder, "", "", format_cell(error), format_cell(limit), "", outcome])
    yield markdown.table(rows, right_aligned=range(1, 6))
    if unchecked := result["unchecked"]:
        yield markdown.bullets(f"Not checked: {path}, as {why}." for path, why in unchecked.items())


def _render_export(result: JsonObject) -> Iterator[str]:
    yield _facts_table(
        {
            "Session from the original": f"{result['session_from_original_s']:.2f} s",
            "Session from the export": f"{result['session_from_compiled_s']:.2f} s",
            "Size": format_bytes(result["bytes"]),
        }
    )


def _render_import(result: JsonObject) -> Iterator[str]:
    yield f"A new process loaded the export in {result['load_s']:.2f} s.\n"
    if "checks" in result:
        yield from _render_accuracy(result)


def _render_other_kernels(result: JsonObject) -> Iterator[str]:
    fused, provider = "the fused kernels", "the provider's kernels"
    own, default = (fused, provider) if result["fused_decode"] else (provider, fused)
    yield f"These rows decode on {own}. The other parts decode on {default}.\n"


def _render_speeds(records: list[JsonObject]) -> Iterator[str]:
    results = [record["metrics"] for record in records]
    shown = {head: key for head, key in _SPEED_COLUMNS.items() if any(r.get(key) for r in results)}
    rows = [[format_cell(result[key]) for key in shown.values()] for result in results]
    yield markdown.table([list(shown), *rows], right_aligned=range(len(shown)))
    config = records[0]["config"]
    remarks = [
        f"Means, with -r {config['measured_runs']} -w {config['warmup_runs']} --rounds "
        f"{config['rounds']}. First use is the time to a process's very first token."
    ]
    sources = {record["metadata"]["gpu_memory_source"] for record in records} - {None}
    remarks += [f"GPU memory is {source}." for source in sources]
    for record in records:
        if record["error"]:
            remarks.append(f"Prompt {record['metrics']['prompt_length']} failed. {record['error']}")
    yield markdown.bullets(remarks)


_RENDERERS = {
    "doctor": _render_machine,
    "load": _render_model,
    "verify": _render_accuracy,
    "compile": _render_export,
    "reload": _render_import,
    "other kernels": _render_other_kernels,
}
