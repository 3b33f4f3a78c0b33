import errno
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from genloop.decoder.decoder import Decoder
from genloop.jobs import cluster
from support import DATA, copy_package, package, shared_model

NAME = "gemma2-oga-gqa"
FLAGS = "-m", package(NAME), "--max-new-tokens", 6, "--provider", "cpu", "--threads", 1


def write_job(path, count, encoding="utf-8", ending="\n"):
    lines = [{"id": i, "prompt": f"say é {i}", "temperature": 1, "seed": i} for i in range(count)]
    path.write_bytes(
        "".join(json.dumps(line, ensure_ascii=False) + ending for line in lines).encode(encoding)
    )
    return path


def records(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def test_each_line_gets_its_answer_and_a_bad_one_its_number(cli, tmp_path):
    lines = [
        b'{"prompt": "hi", "note": "mine", "seed": null}',
        b"",
        b"{oops",
        b'{"prompt": "hi", "temprature": 1}',
        b'{"prompt": "caf\xe9"}',
        b"[1]",
        b'{"custom_id": "x", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}',
    ]
    (source := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    status, _, notes = cli("batch", source, "-o", tmp_path / "out.jsonl", *FLAGS)
    first, *bad, last = records(tmp_path / "out.jsonl")
    expected = shared_model(NAME).generate("hi", max_new_tokens=6)
    assert (status, first["text"], last["token_ids"], last["id"]) == (
        1,
        expected.text,
        expected.token_ids[:2],
        "x",
    )
    assert [record["line"] for record in bad if record["error"] in notes] == [3, 4, 5, 6]
    assert "ignored: note" in notes


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_files_as_windows_saves_them(cli, tmp_path, encoding, ending):
    cli("batch", write_job(tmp_path / "clean", 3), "-o", tmp_path / "expected", *FLAGS)
    assert (
        cli(
            "batch", write_job(tmp_path / "in", 3, encoding, ending), "-o", tmp_path / "out", *FLAGS
        )[0]
        == 0
    )
    assert records(tmp_path / "out") == records(tmp_path / "expected")


def test_a_killed_job_resumes_with_nothing_lost_or_repeated(cli, tmp_path):
    source, output = write_job(tmp_path / "in", 400), tmp_path / "out"
    cli("batch", source, "-o", tmp_path / "expected", *FLAGS)
    command = [sys.executable, "-m", "genloop", "batch", source, "-o", output, *map(str, FLAGS)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
        job.kill()
    done = output.read_bytes()
    assert 0 < done.count(b"\n") < 400
    output.write_bytes(done[:-5])  # As if the kill had come within a line.
    status, _, notes = cli("batch", source, "-o", output, *FLAGS)
    assert (status, "Resuming" in notes or done.count(b"\n") == 1) == (0, True)
    assert output.read_bytes() == (tmp_path / "expected").read_bytes()


def test_a_file_that_is_not_this_jobs_output_is_left_alone(cli, tmp_path):
    source = write_job(tmp_path / "in", 2)
    cli("batch", source, "-o", tmp_path / "out", *FLAGS)
    (tmp_path / "notes").write_text("precious")
    source.write_text('{"prompt": "changed"}\n')
    for output in (tmp_path / "out", tmp_path / "notes"):
        before = output.read_bytes()
        status, _, notes = cli("batch", source, "-o", output, *FLAGS)
        assert (status, "cannot resume" in notes, output.read_bytes()) == (1, True, before)


def test_input_may_be_piped_and_the_output_must_be_a_file_of_its_own(cli, tmp_path):
    content = (source := write_job(tmp_path / "in", 2)).read_bytes()
    assert cli("batch", "-", "-o", tmp_path / "out", *FLAGS, stdin=content)[0] == 0
    assert [record["id"] for record in records(tmp_path / "out")] == [0, 1]
    not_files = dict.fromkeys(("-", ".", tmp_path), "be a file")
    for output, cause in {source: "is the input", **not_files}.items():
        status, _, notes = cli("batch", source, "-o", output, *FLAGS)
        assert (status, cause in notes, source.read_bytes()) == (1, True, content)


def test_ray_workers_get_a_path_that_needs_no_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path))
    (tmp_path / "model").mkdir()
    assert cluster._pin_model_and_adapter("~/model", {}) == (str(tmp_path / "model"), {})


def test_whole_numbers_may_have_a_decimal_point(cli, tmp_path):
    line = json.dumps(
        {"prompt": [2, 200], "max_tokens": 3, "seed": 1, "top_k": 9, "temperature": 1}
    )
    (tmp_path / "in").write_text(f"{line}\n{json.dumps(json.loads(line, parse_int=float))}")
    assert cli("batch", tmp_path / "in", "-o", tmp_path / "out", *FLAGS)[0] == 0
    whole, pointed = records(tmp_path / "out")
    assert whole["token_ids"] == pointed["token_ids"]


def test_a_bad_flag_is_not_recorded_against_the_lines(cli, tmp_path):
    job = "batch", write_job(tmp_path / "in", 2), "-o", tmp_path / "out", *FLAGS
    assert [cli(*job, "--regex", regex)[0] for regex in ("(", "a")] == [1, 0]


def test_a_job_does_not_resume_with_another_model_or_option(cli, tmp_path):
    job = "batch", write_job(tmp_path / "in", 2), "-o", tmp_path / "out", *FLAGS
    cli(*job)
    assert cli(*job, "--threads", 2)[0] == 0
    for change in (("-m", package("moe-gqa")), ("--top-k", 3)):
        status, _, notes = cli(*job, *change)
        assert (status, "cannot resume" in notes) == (1, True)


def test_a_line_that_breaks_the_template_fails_alone(cli, tmp_path):
    folder = copy_package(NAME, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ 6 // (messages[0].content | int) }}")
    (source := tmp_path / "in").write_text("".join(f'{{"prompt": "{n}"}}\n' for n in (1, 0, 2)))
    status, _, notes = cli("batch", source, "-o", tmp_path / "out", *FLAGS, "-m", folder)
    assert ["error" in record for record in records(tmp_path / "out")] == [False, True, False]
    assert (status, "line 2" in notes, "3/3" in notes) == (1, True, True)


@pytest.mark.logs_warnings
def test_a_lost_device_stops_the_job_and_a_rerun_finishes_it(cli, tmp_path, monkeypatch):
    job = "batch", write_job(tmp_path / "in", 2), "-o", tmp_path / "out", *FLAGS
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "forward", Mock(side_effect=RuntimeError("device lost")))
        status, _, notes = cli(*job)
    assert (status, "device lost" in notes, records(tmp_path / "out")) == (1, True, [])
    assert (cli(*job)[0], len(records(tmp_path / "out"))) == (0, 2)


def test_a_job_knows_its_model_by_content(cli, tmp_path):
    """Every export's graph is called model.onnx, and a fine-tune changes only the weights."""
    first, moved, tuned, prompted = (copy_package(NAME, tmp_path / name) for name in "abcd")
    weights = np.fromfile(first / "model.onnx.data", np.float32)
    weights[len(weights) // 2] += 1
    weights.tofile(tuned / "model.onnx.data")
    (prompted / "chat_template.jinja").write_text("{{ messages[0].content }}")
    job = "batch", write_job(tmp_path / "in", 3), "-o", (output := tmp_path / "out"), *FLAGS
    cli(*job, "-m", first / "model.onnx")
    whole = output.read_bytes()
    output.write_bytes(begun := whole[: len(whole) // 2])
    for other in (tuned, prompted):
        status, _, notes = cli(*job, "-m", other / "model.onnx")
        assert (status, "another model" in notes, output.read_bytes()) == (1, True, begun)
    assert (cli(*job, "-m", moved / "model.onnx")[0], output.read_bytes()) == (0, whole)


def test_an_output_of_version_2_is_resumed(cli, tmp_path):
    whole = (DATA / "batch" / "output-2.jsonl").read_bytes()
    (output := tmp_path / "out").write_bytes(whole[: len(whole) * 3 // 5])
    status, _, notes = cli("batch", DATA / "released" / "batch-input.jsonl", "-o", output, *FLAGS)
    assert (status, "Resuming: 2 of 4" in notes, output.read_bytes()) == (0, True, whole)


def test_a_full_disk_names_the_file_and_the_job_resumes(cli, tmp_path, monkeypatch):
    class Filling(io.FileIO):
        def write(self, data):
            if self.tell() >= 300:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[: 300 - self.tell()])

    def open_file(path, mode="r", *arguments, real=Path.open, **more):
        if mode == "ab":
            return io.BufferedWriter(Filling(path, mode))
        return real(path, mode, *arguments, **more)

    job = "batch", write_job(tmp_path / "in", 4), *FLAGS, "-o"
    cli(*job, tmp_path / "expected")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_file)
        status, _, notes = cli(*job, tmp_path / "out")
    assert status == 1
    assert f"{tmp_path / 'out'} could not be written: the disk is full" in notes
    assert "the same command to resume" in notes
    assert cli(*job, tmp_path / "out")[0] == 0
    assert (tmp_path / "out").read_bytes() == (tmp_path / "expected").read_bytes()


def test_a_lines_system_prompt_and_format_are_honoured(cli, tmp_path):
    schema = {"type": "string", "enum": ["yes", "no"]}
    asked = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    hi, system = {"role": "user", "content": "hi"}, {"role": "system", "content": "Be brief."}
    lines = [
        ({"prompt": "hi", "system": "Be brief."}, [system, hi], {"regex": "[a-z]+"}),
        ({"messages": [hi], "system": "Be brief.", "regex": "1+"}, [system, hi], {"regex": "1+"}),
        ({"prompt": "hi", "response_format": asked}, "hi", {"json_schema": schema}),
        ({"prompt": "hi", "response_format": {"type": "text"}, "n": 1}, "hi", {}),
        (
            {
                "prompt": "hi",
                "response_format": {"type": "json_object"},
                "max_completion_tokens": 2,
            },
            "hi",
            {"json_schema": {"type": "object"}, "max_new_tokens": 2},
        ),
    ]
    (source := tmp_path / "in").write_text("\n".join(json.dumps(line[0]) for line in lines))
    status, _, notes = cli("batch", source, "-o", tmp_path / "out", *FLAGS, "--regex", "[a-z]+")
    assert (status, "ignored" in notes) == (0, False)
    for record, (_, prompt, options) in zip(records(tmp_path / "out"), lines, strict=True):
        expected = shared_model(NAME).generate(prompt, **{"max_new_tokens": 6} | options)
        assert record["token_ids"] == expected.token_ids
        assert record["usage"]["prompt_tokens"] == expected.usage.prompt_tokens


def test_a_key_that_would_change_the_answer_is_never_dropped(cli, tmp_path):
    lines = {
        "chat template": {"prompt": [2, 200], "system": "a"},
        "which raw": {"prompt": "hi", "system": "a", "raw": True},
        "both": {"messages": [{"role": "system", "content": "b"}], "system": "a"},
        "only one of": {"prompt": "hi", "response_format": {"type": "json_object"}, "regex": "a"},
        "response_format must": {"prompt": "hi", "response_format": "json"},
        "line of its own": {"prompt": "hi", "n": 2},
        "Use thinking": {"prompt": "hi", "reasoning_effort": "high"},
    }
    (source := tmp_path / "in").write_text("\n".join(map(json.dumps, lines.values())))
    assert cli("batch", source, "-o", tmp_path / "out", *FLAGS)[0] == 1
    for cause, record in zip(lines, records(tmp_path / "out"), strict=True):
        assert cause in record["error"]


# For every process of a cluster: record how Ray decides, and stop and record any outside contact.
WATCHER = """
import os, sys

def record(line):
    with open(os.environ["WATCHED"], "a") as file:
        print(line, file=file)

def watch(event, arguments):
    if event == "open" and str(arguments[0]).endswith("ray_bootstrap_config.yaml"):
        if arguments[1] == "r":
            is_users = os.path.dirname(arguments[0]) == os.path.dirname(os.environ["WATCHED"])
            record(f"configuration: {os.path.exists(arguments[0])}, the user's: {is_users}")
    elif event in ("socket.connect", "socket.getaddrinfo"):
        address = arguments[1] if event == "socket.connect" else arguments
        own = (None, "localhost", "127.0.0.1", "::1", sys.modules["socket"].gethostname())
        if isinstance(address, tuple) and address[0] not in own:
            record(f"contact: {address[0]}")
            raise ConnectionRefusedError

sys.addaudithook(watch)
"""


def test_a_local_cluster_gives_the_same_file_and_contacts_nobody(cli, tmp_path):
    pytest.importorskip("ray.data")
    source = write_job(tmp_path / "in", 70)
    flags = FLAGS[:-4]  # A job that names the CPU asks Ray for no GPU.
    cli("batch", source, "-o", tmp_path / "expected", *flags)
    command = ["batch", source, "-o", tmp_path / "out", *flags, "--ray", "local"]
    # If genloop failed to give Ray a configuration, this one would keep it from asking the clouds.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    environment = os.environ | {
        "HOME": str(tmp_path),
        "USERPROFILE": str(tmp_path),
        "PYTHONPATH": str(tmp_path),
        "WATCHED": str(tmp_path / "watched"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It then stays on loopback.
        "RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 2}',  # Ray only counts them.
    }
    if sys.platform == "linux":  # The workers must then find the cache folder by the user's home.
        environment |= {"GENLOOP_CACHE": "", "XDG_CACHE_HOME": ""}
    subprocess.run(
        [sys.executable, "-m", "genloop", *map(str, command)],
        env=environment,
        check=True,
        timeout=240,
    )
    assert (tmp_path / "out").read_bytes() == (tmp_path / "expected").read_bytes()
    watched = set((tmp_path / "watched").read_text().splitlines())
    assert watched == {"configuration: True, the user's: False"}
    assert sys.platform != "linux" or any(tmp_path.glob(".cache/genloop/graphs/*/package"))
