"""`genloop compare`, on stored files and on made-up ones."""

import copy
import csv
import json
import re
import statistics
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import genloop
from genloop.bench import markdown, records, tables
from genloop.bench.comparison import LoadedResults, compare_files
from made_up import record
from support import DATA

RELEASED, VERSION_1 = DATA / "released", DATA / "bench" / "version-1"
STEADY, SLOWER = [[1.0], [1.01], [0.99], [1.0]], [[1.2], [1.21], [1.19], [1.21]]
HOSTILE = "=1+1 | <img src=x> [a](http://b) *c* `d` @e \x1b[2J\n# f"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(stem, *content):
    records.ResultFiles(Path(stem)).write(content)
    return f"{stem}.json"


def compared(cli, *arguments):
    status, printed, notes = cli("compare", *arguments, "--json")
    assert printed, notes
    result = json.loads(printed)
    assert status == (not result["passes"])
    return result, [change for each in result["comparisons"] for change in each["changes"]]


def fails_for(cli, files, *facts):
    """Return whether comparing the files gives a single failure, which names all these facts."""
    (failure,) = compared(cli, *files)[0]["failures"]
    return all(fact in failure for fact in facts)


def test_the_status_follows_the_limit(cli):
    files = written("old", record("a", STEADY)), written("new", record("b", SLOWER))
    status, printed, _ = cli("compare", *files)
    assert (status, printed.splitlines()[-1]) == (1, "FAIL: 2 regressions of more than 5%.")
    assert re.search(r"Decode step \(ms\) .* 1\.203 +1\.1\d\d to 1\.2\d\d +REGRESSION", printed)
    assert cli("compare", *files, "--max-regression", "25%")[0] == 0
    assert cli("compare", *reversed(files))[0] == 0


def test_runs_that_overlap_are_no_regression_when_their_medians_are_recorded(cli):
    def by_median(arm, runs):
        made = record(arm, [runs])
        made["config"]["aggregation"] = "median"
        made["metrics"]["time_to_first_token_ms"] = 1000 * statistics.median(runs)
        return written(arm, made)

    _, changes = compared(cli, by_median("old", [10, 10, 13]), by_median("new", [13, 13, 13]))
    (change,) = (c for c in changes if c["metric"] == "time_to_first_token_ms")
    assert (change["basis"], change["verdict"] == "regression") == ("ranges", False)


@pytest.mark.parametrize("old", ["bench.json", "bench.csv"])
@pytest.mark.parametrize("new", [".json", ".csv"])
def test_the_releases_files_compare_with_todays(cli, old, new):
    result, changes = compared(cli, RELEASED / old, VERSION_1.with_suffix(new))
    decode = [c for c in changes if c["metric"] == "token_generation_latency_ms"]
    stored = [r["metrics"] for r in json.loads((RELEASED / "bench.json").read_text("utf-8"))]
    assert [c["old"] for c in decode] == pytest.approx(
        [stored[index]["token_generation_latency_ms"] for index in (0, 2, 1, 3)]
    )
    assert {c["basis"] for c in decode} == {"independent" if new == ".json" else "ranges"}
    assert [each["old"].split()[0] for each in result["comparisons"]] == ["genloop", "oga"]


def test_an_image_row_of_the_release_is_matched_by_its_text(cli):
    result, changes = compared(cli, RELEASED / "bench-image.json", DATA / "bench" / "image-1.json")
    assert {(change["text_length"], change["has_image"]) for change in changes} == {(16, True)}
    assert not any("Only in" in note for note in result["notes"])


def test_two_files_of_the_release_fail_only_when_their_runs_lie_apart(cli):
    content = json.loads((RELEASED / "bench.json").read_text("utf-8"))
    assert compared(cli, RELEASED / "bench.json", RELEASED / "bench.json")[0]["passes"]
    for key in content[0]["metrics"]:
        content[0]["metrics"][key] = content[0]["metrics"][key] and (
            content[0]["metrics"][key] * (2 if key.endswith("_ms") else 1)
        )
    Path("slow.json").write_text(json.dumps(content), "utf-16")  # As PowerShell would copy it.
    result, changes = compared(cli, RELEASED / "bench.json", "slow.json")
    assert result["regressions"] == 2
    assert all(change["interval"] is None for change in changes)
    assert "there is no interval" in result["notes"][0]


def test_a_baseline_is_the_old_side(cli):
    result, changes = compared(cli, VERSION_1.with_suffix(".json"))
    assert [(each["old"], each["new"]) for each in result["comparisons"]] == [("oga", "genloop")]
    assert {change["basis"] for change in changes} == {"paired"}


def test_a_failed_row_or_an_unfinished_sweep_does_not_pass(cli):
    old = written("old", record("a", STEADY, rows=2), record("a", STEADY, length=32, rows=2))
    crashed = written("crashed", record("a", STEADY), record("a", [], length=32, error="It died."))
    assert fails_for(cli, [old, crashed], "crashed.json", "prompt 32", "It died.")
    killed = written("killed", record("a", STEADY, rows=2))
    assert "1 of its 2 rows" in compared(cli, old, killed)[0]["failures"][0]
    assert "crashed.json failed at" in compared(cli, crashed, old)[0]["failures"][0]
    fewer = written("fewer", record("a", STEADY))
    assert fails_for(cli, [old, fewer], "fewer.json lacks", "prompt 32")
    more, _ = compared(cli, fewer, old)
    assert more["passes"] and re.search("Only in old.json.*prompt 32", more["notes"][0])


def test_a_csv_shows_that_its_sweep_did_not_finish(cli):
    written("killed", record("a", STEADY, rows=2), record("b", STEADY, rows=2))
    for files in (["killed.csv"], ["killed.csv", "killed.csv"]):
        assert fails_for(cli, files, "killed.csv", "1 of its 2 rows")
    stored = DATA / "bench" / "version-2.csv"
    assert compared(cli, stored, stored)[0]["passes"]
    Path("cut.csv").write_text("\n".join(stored.read_text("utf-8").splitlines()[:2]), "utf-8")
    assert "1 of its 2 rows" in compared(cli, "cut.csv", stored)[0]["failures"][0]


def test_a_missing_arm_or_figure_does_not_pass(cli):
    old = written("old", record("a", STEADY), record("b", STEADY))
    new = written("new", blank := record("a", STEADY))
    assert fails_for(cli, [old, new], "new.json", "arm b")
    blank["metrics"]["token_generation_latency_ms"] = None
    written("blank", blank)
    assert "no decode time" in compared(cli, "new.csv", "blank.csv")[0]["failures"][0]


@pytest.mark.parametrize("status", ["failed", "unfinished", "not run"])
def test_a_report_without_its_image_sweep_does_not_pass(cli, status):
    report = json.loads((DATA / "bench" / "report-1.json").read_text("utf-8"))
    report["parts"]["images"] |= {"status": status, "reason": None, "records": []}
    Path("report.json").write_text(json.dumps(report))
    assert fails_for(cli, ["report.json"] * 2, "report.json", "images", status)


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".json", '{"batch_size": 8, "learning_rate": 0.1}'),
        (".json", '[{"batch_size": 8}]'),
        (".json", '[{"config": {}, "metadata": {}, "metrics": {"batch_size": 8}}]'),
        (".json", json.dumps([record("a", STEADY) | {"my_note": "keep"}])),
        (".json", (DATA / "bench" / "report-1.json").read_text("utf-8")),
        (".json", "[]"),
        (".csv", "Batch Size,Loss\n8,0.1\n"),
        (".csv", "My note," + VERSION_1.with_suffix(".csv").read_text("utf-8")),
    ],
    ids=range(8),
)
def test_bench_does_not_replace_a_users_own_file(cli, suffix, content):
    (path := Path(f"run1{suffix}")).write_text(content, "utf-8")
    status, _, notes = cli("bench", "model", "-o", "run1")
    assert (status, "holds something else" in notes, path.read_text("utf-8")) == (1, True, content)


def test_bench_replaces_its_own_files_of_every_version():
    for stem in (RELEASED / "bench", VERSION_1, DATA / "bench" / "version-2"):
        assert records.can_overwrite(stem)


def test_what_differs_between_two_runs_is_shown(cli):
    old, new = record("a", STEADY), record("a", STEADY)
    old["metadata"] |= {"precision": "fp16", "device": "hip"}
    new["metadata"] |= {"precision": "int4", "device": "hip"}
    new["config"]["provider_options"] = {"level": "3"}
    result, _ = compared(cli, written("old", old), written("new", new))
    assert result["comparisons"][0]["differences"] == {
        "Precision": ["fp16", "int4"],
        "provider_options.level": [None, "3"],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no results"),
        ("[]", "holds no results"),
        ('{"a": 1}', "holds no results"),
        ('[{"metrics": {"batch_size": 1}}]', "is damaged"),
        ("name,age\nAda,36\n", "holds no results"),
        (json.dumps([record("a", STEADY)])[:-9], "is damaged"),
        (json.dumps([record("a", STEADY) | {"format_version": 2}]), "Upgrade genloop"),
        (json.dumps([record("a", STEADY, length=99)]), "No row is in both"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_compared_is_named(cli, content, message):
    Path("bad.json").write_text(content)
    status, printed, notes = cli("compare", written("good", record("a", STEADY)), "bad.json")
    assert (status, printed, message in notes, "bad.json" in notes) == (1, "", True, True)


def places(value, path=()):
    members = value.items() if isinstance(value, dict) else ()
    for key, member in enumerate(value[:2]) if isinstance(value, list) else members:
        yield (*path, key)
        yield from places(member, (*path, key))


STORED = [
    json.loads(path.read_text("utf-8"))[:1]
    for path in (RELEASED / "bench.json", VERSION_1.with_suffix(".json"))
]


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_record_is_refused_or_compared(data):
    whole = data.draw(st.sampled_from(STORED))
    damaged = parent = copy.deepcopy(whole)
    *path, last = data.draw(st.sampled_from(list(places(damaged))))
    for key in path:
        parent = parent[key]
    odd = [None, -1, 0, 1e308, float("nan"), float("inf"), "x", [], {}, [0], {"a": None}]
    parent[last] = data.draw(st.sampled_from(odd))
    with suppress(genloop.ArgumentError):
        comparison = compare_files(LoadedResults("a", whole), LoadedResults("b", damaged), 5)
        json.dumps(tables.as_json(comparison), allow_nan=False)
        assert tables.as_markdown(comparison).startswith(("**PASS", "**FAIL", "**INCONCLUSIVE"))


def test_a_name_stays_text_in_a_terminal_a_spreadsheet_and_markdown(cli):
    run = written("run", record("a", STEADY), record(HOSTILE, [], error=HOSTILE))
    printed = cli("compare", run)[1]
    assert "\x1b" not in printed
    assert not any(line.startswith("# f") for line in printed.splitlines())
    with Path("run.csv").open(newline="", encoding="utf-8") as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["Arm"], last["Error"]) == (f"'{HOSTILE}",) * 2
    assert records.read(Path("run.csv"))[-1]["config"]["arm"] == HOSTILE
    html = MarkdownIt().render(cli("compare", run, "--markdown")[1])
    assert set(re.findall(r"<(\w+)", html)) == {"p", "strong", "ul", "li", "h3"}
    assert "@e" not in html


@given(st.text(" a1.)\\`*_[]()<>|&;~$#!+-=:\n", min_size=1).filter(str.strip))
def test_markdown_shows_any_text_as_it_is(text):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    for page in (markdown.table([[text]]), markdown.bullets([text]), f"# {markdown.escape(text)}"):
        (inline,) = (token for token in parser.parse(page) if token.type == "inline")
        assert [(c.type, c.content) for c in inline.children] == [("text", " ".join(text.split()))]
    assert [token.content for token in parser.parse(markdown.code_block(text))] == [f"{text}\n"]


def keys_of(value):
    """Return every path of keys in a JSON value, where a list's first member stands for all."""
    return {path for path in places(value) if 1 not in path}


def test_the_json_of_compare_and_doctor_keeps_the_keys_of_version_1(cli):
    compare, doctor = (
        json.loads((DATA / "bench" / f"{name}-1.json").read_text("utf-8"))
        for name in ("compare", "doctor")
    )
    assert keys_of(compare) <= keys_of(compared(cli, VERSION_1.with_suffix(".json"))[0])
    now = json.loads(cli("doctor", "--json")[1])
    assert doctor.keys() <= now.keys()
    assert keys_of(doctor["providers"][-1]) <= keys_of(now["providers"][-1])  # The CPU's.


def test_a_csv_may_have_blank_rows_and_other_spacing_and_case():
    header, *rows = VERSION_1.with_suffix(".csv").read_text("utf-8").splitlines()
    lines = [header.upper().replace(",", " , "), "  ", *rows, ",,,"]
    Path("edited.csv").write_text("\n".join(lines), "utf-8")
    assert records.read(Path("edited.csv")) == records.read(VERSION_1.with_suffix(".csv"))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text.replace(",", ";"), "split at commas, has no column 'Batch Size'"),
        (lambda text: text.replace("Token Generation Latency (ms)", "Decode"), "no column 'Token"),
        (lambda text: text.splitlines()[0] + "\n1,16", "line 2 has 2 of"),
        (lambda text: "[\n{},\n]", "line [23] column"),
    ],
)
def test_a_file_that_cannot_be_compared_is_refused_with_the_cause(edit, cause):
    Path("edited").write_text(edit(VERSION_1.with_suffix(".csv").read_text("utf-8")), "utf-8")
    with pytest.raises(genloop.ArgumentError, match=cause):
        records.read(Path("edited"))
