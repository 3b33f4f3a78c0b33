"""`genloop bench`, really run. No test depends on how long anything takes."""

import csv
import hashlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import genloop
from genloop.api.model import runtime_of
from genloop.bench.records import OutputFile
from genloop.bench.records import read as read_records
from genloop.processes.calls import WorkerError, WorkerProcesses
from genloop.speculation.policy import DraftPolicy
from genloop_models.errors import warn
from open_files import opened
from support import DATA, copy_package, package, shared_model

NAME = "gemma2-oga-gqa"
ON_CPU = "-e", "cpu", "--threads", 1
ONCE = "-r", 1, "-w", 0

# Logs each worker's call, then does what the test asks.
SPY = """
import json, os, sys, tempfile, time
if "genloop.processes.worker" in sys.orig_argv:
    call = json.load(open(sys.orig_argv[-1], encoding="utf-8"))
    job = call["with"][0]
    seen = {"arm": os.environ.get("ARM"), "pid": os.getpid(), "job": job}
    seen["name"] = call["function"].partition(":")[2]
    seen["folders"] = [tempfile.gettempdir(), os.environ["TEMP"], os.environ["TMP"]]
    with open("calls.jsonl", "a") as log:
        print(json.dumps(seen), file=log)
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def results():
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file)), json.loads(Path("out.json").read_text("utf-8"))


def bench(cli, *arguments, status=0):
    found, printed, notes = cli("bench", *arguments, "-o", "out.csv")
    assert found == status, notes
    return *results(), printed, notes


def calls():
    return [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]


@pytest.mark.usefixtures("impatient", "in_process")
def test_a_sweep_loses_no_row_while_its_csv_is_open(cli):
    bench(cli, "-i", package(NAME), *ON_CPU, *ONCE, "-g", 1)
    Path("out-2.csv").write_text("mine")
    with opened("out.csv"):
        old, records, _, notes = bench(cli, "-i", package(NAME), *ON_CPU, *ONCE, "-g", "2,3")
    assert (len(old), len(records), len(read_records(Path("out-3.csv")))) == (1, 2, 2)
    assert (notes.count("open in another program"), "Wrote out-3.csv" in notes) == (1, True)
    assert Path("out-2.csv").read_text() == "mine"


@pytest.mark.usefixtures("impatient")
def test_results_return_to_their_own_file_once_it_is_closed(tmp_path):
    (output := OutputFile(Path("out.csv"))).write(b"1")
    with opened("out.csv"), pytest.warns(genloop.GenloopWarning, match="open in another program"):
        output.write(b"12")
        with opened("out-2.csv"):
            output.write(b"123")
    assert (output.path.name, output.path.read_bytes()) == ("out-3.csv", b"123")
    output.write(b"1234")
    assert (Path("out.csv").read_bytes(), Path("out-3.csv").exists()) == (b"1234", False)


@pytest.mark.usefixtures("in_process")
def test_it_counts_what_was_really_there(cli):
    shape = "-b", 3, "-l", 16, "-g", "1,8", "-r", 2, "-w", 1, "--rounds", 1
    rows, records, _, notes = bench(cli, "-i", package(NAME), *ON_CPU, *shape, "--plot", "out.svg")
    assert [list(row.values())[:4] for row in rows] == [
        ["3", "16", "1", "17"],
        ["3", "16", "8", "24"],
    ]
    released = (DATA / "released" / "bench.csv").read_text().splitlines()[0].split(",")
    assert list(rows[0])[: len(released)] == released
    assert rows[0]["Token Generation Latency (ms)"] == rows[1]["Drafted Tokens"] == ""
    metrics, (process,) = records[1]["metrics"], records[1]["processes"]
    for phase in ("prompt_processing", "token_generation"):
        product = metrics[f"{phase}_throughput_tps"] * metrics[f"{phase}_latency_ms"]
        assert product == pytest.approx(3000)
    assert metrics["wall_clock_throughput_tps"] * metrics["wall_clock_time_s"] == pytest.approx(72)

    (first,), timed = process["warmups"], process["samples"]
    assert [len(run["steps"]) for run in (first, *timed)] == [7, 7, 7]
    warm = [1000 * (run["prefill"] + run["first_step"]) for run in timed]
    assert metrics["time_to_first_token_ms"] == pytest.approx(sum(warm) / 2)
    cold = 1000 * (first["prefill"] + first["first_step"])
    assert metrics["first_use_time_to_first_token_ms"] == pytest.approx(cold)

    old = json.loads((DATA / "released" / "bench.json").read_text("utf-8"))[0]
    assert all(old[part].keys() <= records[0][part].keys() for part in old)
    assert "Row 2 of 2" in notes
    assert "Decode step (ms)" in Path("out.svg").read_text("utf-8")


@pytest.mark.usefixtures("in_process")
def test_drafts_are_counted_and_their_tokens_share_a_steps_time(cli, monkeypatch):
    monkeypatch.setattr(DraftPolicy, "best_length", lambda self, record, longest: min(3, longest))
    monkeypatch.setattr(DraftPolicy, "longest_draft", lambda self, position: 3)
    # The model drafts for itself, so every draft is right: the first token, then four a step.
    model = package(NAME)
    flags = "--speculate", model, "-k", 1, "-g", 13, *ONCE
    (row,), (record,), printed, _ = bench(cli, model, *ON_CPU, *flags)
    assert float(row["Drafted Tokens"]) == record["metrics"]["accepted_tokens"] == 9
    assert "Accepted Tokens" in printed
    assert record["metrics"]["cache_bytes"] > 0
    steps = record["processes"][0]["samples"][0]["steps"]
    assert steps == pytest.approx([first for first in steps[::4] for _ in range(4)], abs=1e-6)
    assert len(steps) == 12


def test_arms_take_turns_in_processes_and_folders_of_their_own(cli, in_workers):
    in_workers(SPY)
    checkpoint = DATA / "families" / "llama"
    arms = "--arm", "a:ARM=a", "--arm", f"b:ARM=b,model={checkpoint},precision=fp32,top_k=3"
    shape = "-g", 2, "-r", 3, "--rounds", 2, "-w", 0
    _, records, printed, _ = bench(cli, package(NAME), *ON_CPU, *arms, *shape)
    assert [(call["name"], call["arm"], call["job"]["repetitions"]) for call in calls()] == [
        ("first_load", "a", 3),
        ("first_load", "b", 3),
        ("measure", "a", 2),
        ("measure", "b", 2),
        ("measure", "b", 1),
        ("measure", "a", 1),
    ]
    folders = {folder for call in calls() for folder in call["folders"]}
    assert len(folders) == len({call["pid"] for call in calls()}) == 6
    assert not any(Path(folder).exists() for folder in folders)
    # The checkpoint was converted by its first load, and a timed process gets the result.
    assert calls()[3]["job"]["source"].endswith(".onnx")
    assert [record["config"]["options"]["top_k"] for record in records] == [50, 3]
    assert [record["metadata"]["family"] for record in records] == ["gemma2", "llama"]
    assert "b against a" in printed


def test_a_gguf_file_is_measured_in_the_precision_that_labels_it(cli, in_workers):
    in_workers(SPY)
    source = DATA / "gguf" / "gemma4-moe-Q4_0" / "model.gguf"
    _, (record,), _, _ = bench(cli, source, *ON_CPU, "-pr", "fp32", "-g", 2, *ONCE)
    with genloop.load(calls()[-1]["job"]["source"], provider="cpu") as measured:
        assert runtime_of(measured).plan.precision == record["metadata"]["precision"] == "fp32"


def test_each_library_is_measured_and_identified(cli, hip_library):
    contents = {"old": hip_library.read_bytes(), "new": hip_library.read_bytes() + b"\0"}
    for name, content in contents.items():
        Path(name).mkdir()
        Path(name, hip_library.name).write_bytes(content)
    libraries = "-epl", f"old/{hip_library.name}", "-epl", f"new/{hip_library.name}"
    _, records, printed, _ = bench(cli, package("moe-gqa"), *libraries, "-g", 2, *ONCE)
    assert {r["config"]["arm"]: r["metadata"]["library_sha256"] for r in records} == {
        name: hashlib.sha256(content).hexdigest() for name, content in contents.items()
    }
    assert {(r["config"]["provider"], r["metadata"]["precision"]) for r in records} == {
        ("hip", "fp32")
    }
    assert records[0]["metadata"]["versions"]["onnxruntime"]
    assert "Library's SHA-256" in printed


def test_it_runs_beside_oga_with_no_tokenizer(cli, any_oga, in_process):
    in_process.add("measure")
    folder = copy_package(NAME, Path("model"))
    (folder / "tokenizer.json").unlink()
    flags = "-g", 4, "--baseline", "oga", "--profile"
    rows, records, printed, _ = bench(cli, "-i", folder, *ON_CPU, *ONCE, *flags)
    assert [row["Runtime"] for row in rows] == ["genloop", "oga"]
    assert int(rows[0]["Cache Bytes"]) > 0
    assert all(text in printed for text in ("Against OGA", "GroupQueryAttention"))
    assert "GroupQueryAttention" in [part["name"] for part in records[0]["profile"]]


@pytest.mark.usefixtures("in_process")
def test_an_images_tokens_count_in_the_prompt(cli):
    image, model = DATA / "images" / "rgb.png", shared_model("edge-split-gqa")
    placeholder = runtime_of(model).prompt_encoder.placeholder_id("image")
    ids = model.encode([placeholder, *[200] * 16], images=[image])
    flags = package("edge-split-gqa"), *ON_CPU, *ONCE, "-g", 2, "--image", image
    (row,), _, _, _ = bench(cli, *flags)
    assert (int(row["Prompt Length"]), int(row["Image Tokens"])) == (len(ids), len(ids) - 16)
    assert 0 < float(row["Vision Encoder Share of First Token"]) < 1
    status, _, notes = cli("bench", *flags, "-l", model.context_length - 2)
    assert (status, "of them the image's" in notes) == (1, True)


@pytest.mark.usefixtures("in_process")
def test_the_model_is_an_argument_or_a_flag(cli):
    for model in (["absent"], ["--model", "absent"], ["-i", "absent"]):
        assert "absent does not exist" in cli("bench", *model)[2]
    assert "Give one model" in cli("bench", "one", "--model", "another")[2]


def test_lengths_are_checked_before_any_row_runs(cli, in_workers):
    in_workers(SPY)
    status, _, notes = cli("bench", package(NAME), *ON_CPU, "-l", "16,2040", "-o", "out")
    assert (status, "exceed the model's context" in notes) == (1, True)
    assert [call["name"] for call in calls()] == ["first_load"]
    assert not Path("out.json").exists()


def test_a_sweep_goes_on_past_a_row_that_crashes(cli, in_workers, in_process):
    in_process.add("measure")
    in_workers(
        SPY
        + '    if job["prompt_length"] == 8: print("\\x1b[2Jlast words", flush=True); os._exit(3)\n'
    )
    flags = package(NAME), *ON_CPU, *ONCE, "-g", 2, "-l", "8,4", "--plot", "out.png"
    rows, records, _, notes = bench(cli, *flags, status=1)
    assert ("status 3" in rows[0]["Error"], rows[1]["Error"]) == (True, "")
    assert [bool(r["metrics"]["time_to_first_token_ms"]) for r in records] == [False, True]
    assert "␛[2Jlast words" in notes


def test_a_killed_sweep_keeps_its_finished_rows_and_leaves_no_worker(cli, in_workers):
    hang = "import genloop.bench.measuring as m; m.measure = lambda *given: time.sleep(600)"
    in_workers(SPY + f'    if job["prompt_length"] == 8: {hang}\n')
    flags = package(NAME), *ON_CPU, *ONCE, "-g", 2, "-l", "4,8", "-o", "out"
    command = [sys.executable, "-m", "genloop", "bench", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as sweep:
        next(line for line in sweep.stderr if "Row 2" in line)
        while len(Path("calls.jsonl").read_text().split("\n")) < 4:
            time.sleep(0.05)
        worker = psutil.Process(calls()[-1]["pid"])
        sweep.kill()
    rows, records = results()
    assert [row["Prompt Length"] for row in rows] == ["4"]
    assert len(records[0]["processes"][0]["samples"]) == 1
    assert "1 of its 2 rows" in cli("compare", "out.json", "out.json")[1]
    deadline = time.monotonic() + 60
    while is_alive(worker):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not Path(calls()[-1]["folders"][0]).exists()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_worker_that_hangs_is_stopped():
    with pytest.raises(WorkerError, match="stopped after 0.2 seconds"):
        WorkerProcesses(timeout=0.2).call(time.sleep, 600)


@pytest.mark.usefixtures("in_process")
def test_an_answer_that_ends_early_fails_its_row(cli):
    rows, *_ = bench(cli, package(NAME), *ON_CPU, *ONCE, "--arm", "a:stop=e", status=1)
    assert "The answer ended after" in rows[0]["Error"]


def test_a_workers_function_may_be_named_by_a_string():
    assert WorkerProcesses().call("math:gcd", 12, 18) == 6


def test_a_warning_of_every_process_is_given_once():
    workers = WorkerProcesses()
    with pytest.warns(genloop.GenloopWarning, match="Take care") as caught:
        for _ in range(2):
            workers.call(warn, "Take care.")
    assert len(caught) == 1


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arm", "a", "--arm", "a"], "a name of its own"),
        (["-r", 2, "--rounds", 3], "Raise -r"),
        (["--plot", "notes.txt"], "ending in .png"),
        (["--arm", "a", "--arm", "b:ep_library=absent.so"], "absent.so does not exist"),
        (["--arm", "a:cache_mode=x", "--arm", "b"], "arm a did not load. cache_mode"),
    ],
)
def test_a_mistake_is_found_before_anything_is_measured(cli, flags, message):
    status, printed, notes = cli("bench", package(NAME), *flags)
    assert (status, printed, list(Path().iterdir())) == (1, "", [])
    assert message in notes.splitlines()[-1]


@pytest.mark.usefixtures("in_process")
def test_resident_arms_alternate_run_by_run_and_one_may_die(cli, in_workers):
    in_workers(
        SPY
        + """
    from genloop.bench.runtimes import TimedGenloop
    def run(self, *given, real=TimedGenloop.run):
        with open("runs", "a") as log:
            log.write(seen["arm"])
        print("A provider's chatter, on standard output.", flush=True)
        return os._exit(3) if seen["arm"] == "c" else real(self, *given)
    TimedGenloop.run = run
"""
    )
    arms = [flag for name in "abc" for flag in ("--arm", f"{name}:ARM={name}")]
    shape = "-g", 2, "-r", 4, "--rounds", 2, "-w", 1, "--resident"
    _, records, _, _ = bench(cli, package(NAME), *ON_CPU, *arms, *shape, status=1)
    assert Path("runs").read_text() == "cba" + "ab" + "ba" + "ab" + "ba" + "ab"
    counts = [[len(process["samples"]) for process in record["processes"]] for record in records]
    assert counts == [[2, 2], [2, 2], []]
    assert "status 3" in records[2]["error"]
