"""`genloop report`: that it runs whole, survives its parts, and gives nobody away."""

import json
import re
import socket
from pathlib import Path

import huggingface_hub.constants
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import genloop
from genloop.report import page
from genloop.report.parts import compile_package
from genloop.report.privacy import Redactor
from support import DATA, copy_package, edit_json, package

SHORT = "-g", 2, "-r", 1, "-w", 0, "--threads", 1
USER, HOST = "alovelace", "engine-7"

# verify crashes after printing, compile raises, and the first row of the sweep is refused.
FAULTS = """
import json, os, sys
call = json.load(open(sys.orig_argv[-1], encoding="utf-8"))
if call["function"].endswith(":verify"):
    print(f"{os.environ['USER']}@{os.environ['SEEN_HOST']}: no kernels in {os.getcwd()}/a/b.hip:12")
    print("Built in /srv/Secret Plans/v2/gqa.cpp for", call["with"][0], flush=True)
    os.abort()
if call["function"].endswith(":compile_package"):
    import genloop.runtime.compiling
    genloop.runtime.compiling.compile_model = lambda source, *rest: {}[source]
if call["function"].endswith(":measure") and call["with"][0]["prompt_length"] == 4:
    import genloop.bench.measuring
    genloop.bench.measuring.measure = lambda *given: open(os.path.expanduser("~/Secret.txt"))
"""


def read(folder):
    report = json.loads((folder / "report.json").read_text("utf-8"))
    statuses = {name: part["status"] for name, part in report["parts"].items()}
    return report, statuses, (folder / "report.md").read_text("utf-8")


@pytest.fixture
def as_someone(tmp_path, monkeypatch):
    (home := tmp_path / "Secret O'Home").mkdir()
    for name, value in (("HOME", home), ("USERPROFILE", home), ("USER", USER), ("SEEN_HOST", HOST)):
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(socket, "gethostname", lambda: f"{HOST}.example.org")
    return home


def test_every_part_runs_on_hip(cli, tmp_path, hip_flags):
    flags = "-o", tmp_path, "-l", "8,9999", *SHORT, *hip_flags
    status, _, notes = cli("report", package("edge-split-gqa"), *flags)
    report, statuses, markdown = read(tmp_path)
    assert statuses.pop("other kernels") == "skipped"  # A float32 model has no fused kernels.
    assert (status, set(statuses.values()), report["passes"]) == (0, {"passed"}, True), notes
    parts = report["parts"]
    for name in ("verify", "reload"):
        assert 0 <= parts[name]["result"]["checks"]["images"]["relative_l2"] < 1e-3
    assert [record["metrics"]["prompt_length"] for record in parts["text"]["records"]] == [8]
    assert "A row is left out" in parts["text"]["warnings"][0]
    assert parts["images"]["records"][0]["metrics"]["image_tokens"] > 0
    assert len(re.findall(r"(?m)^## ", markdown)) == len(statuses)
    printed = cli("compare", tmp_path / "report.json", tmp_path / "report.json")[1]
    assert "prompt 8 + image" in printed


def test_failures_are_recorded_with_no_name_or_private_path(
    cli, tmp_path, monkeypatch, in_workers, as_someone
):
    (work := tmp_path / "Secret work").mkdir()
    monkeypatch.chdir(work)
    copy_package("gemma2-oga-gqa", work / "Secret-client" / f"{USER}'s model")
    monkeypatch.setenv("HIP_SOME_FILE", "Secret/relative.txt")
    monkeypatch.setenv("HIP_API_KEY", "Secret")
    in_workers(FAULTS)
    flags = "--provider", "cpu", "--session-option", "some.file=Secret dir/x", "-l", "4,8", *SHORT
    status, _, _ = cli("report", f"Secret-client/{USER}'s model", "-o", "out", *flags)
    report, statuses, markdown = read(work / "out")
    assert (status, report["passes"]) == (1, False)
    expected = "passed passed failed failed skipped failed skipped skipped"
    assert list(statuses.values()) == expected.split()
    assert [bool(record["error"]) for record in report["parts"]["text"]["records"]] == [True, False]
    for said in ("<user>@<host>: no kernels in <path>/b.hip:12", "<path>/gqa.cpp for <model>"):
        assert said in markdown
    assert report["parts"]["compile"]["reason"] == 'KeyError: "<model>"'
    assert re.search(r'File "<genloop>.report.parts\.py"', markdown)
    assert sorted(path.name for path in (work / "out").iterdir()) == ["report.json", "report.md"]
    for content in (json.dumps(report), markdown.replace("\\", "")):
        for private in ("Secret", USER, HOST, tmp_path.name, Path(genloop.__file__).parents[1]):
            assert str(private) not in content


PLANTED = {
    "HIPAA_DB": "host=db password=planted1 port=5",
    "ROCKSET_APIKEY": "planted2",
    "CUDA_LICENSE": "planted-3",
    "ORT_CUSTOMER": "plantedcustomer4",
    "HIPDNN_EP_TRACE_FILE": "planted5/trace",
    "HIPDNN_EP_API_TOKEN": "planted/6+x",
    "DATABASE_URL": "postgres://me:planted7@db/planted8",
}
# Acts like a library that prints its settings when it fails.
TELLTALE = f"""
import os
print(*(os.environ[name] for name in {list(PLANTED)}), sep="\\n")
print("planted1 and planted7 were refused: token=planted9, clients/planted10/ckpt", flush=True)
os.abort()
"""


def assert_nothing_planted(folder):
    for name in ("report.json", "report.md"):
        assert not re.findall(r".*planted.*", (folder / name).read_text("utf-8"))


def test_planted_secrets_are_not_published(cli, tmp_path, monkeypatch, in_workers, in_process):
    harmless = {"HIP_VISIBLE_DEVICES": "0,1", "HIPDNN_EP_NEW_TOGGLE": "1"}
    for name, value in (PLANTED | harmless).items():
        monkeypatch.setenv(name, value)
    in_workers(TELLTALE)
    in_process.add("verify")
    model = copy_package("gemma2-oga-gqa", tmp_path / "planted11" / "planted12")
    flags = "--provider", "cpu", "--session-option", "my.api_key=planted13", "-l", 4, *SHORT
    cli("report", model, "-o", tmp_path / "out", *flags)
    report, statuses, markdown = read(tmp_path / "out")
    assert (statuses["verify"], statuses["text"]) == ("failed", "passed")
    assert "<secret> and <secret> were refused: token=<secret>, <path>\n" in markdown
    recorded = report["parts"]["load"]["result"]["environment"]
    assert (harmless.items() <= recorded.items(), recorded.keys() & PLANTED) == (True, set())
    assert_nothing_planted(tmp_path / "out")


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("base", ["clients/planted/ckpt", "planted", "The planted one/ckpt", None])
def test_a_path_that_is_not_on_this_machine_is_not_published(cli, tmp_path, monkeypatch, base):
    """An adapter names its base, or else the user mistypes a path that looks like a Hub id."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = "clients/planted/ckpt"
    if base:
        model = copy_package(DATA / "adapters" / "dense-lora", tmp_path / "adapter")
        edit_json(model / "adapter_config.json", lambda c: c.update(base_model_name_or_path=base))
    cli("report", model, "-o", tmp_path / "out", "--provider", "cpu", *SHORT)
    assert "<model>" in read(tmp_path / "out")[0]["parts"]["load"]["reason"]
    assert_nothing_planted(tmp_path / "out")


def test_a_provider_that_compiles_nothing_is_no_failure(tmp_path):
    made = compile_package(str(package("gemma2-oga-gqa")), {"provider": "cpu"}, tmp_path / "c")
    assert "does not compile" in made["skipped"]


def test_another_file_is_not_replaced(cli, tmp_path):
    (notes := tmp_path / "report.md").write_text("# genloop report\n\nMy own")
    status, _, said = cli("report", "-m", package("moe-gqa"), "-o", tmp_path)
    assert (status, "holds something else" in said) == (1, True)
    assert notes.read_text() == "# genloop report\n\nMy own"


def test_a_stored_report_is_still_read(cli):
    stored = DATA / "bench" / "report-1.json"
    rendered = page.render(json.loads(stored.read_text("utf-8")))
    assert "| verify | passed |" in rendered
    assert page.HEADER_PATTERN.match(rendered.encode())
    assert cli("compare", stored, stored)[0] == 0


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        (r"C:\Users\Ada King\build\hipgpu.dll did not load", "<path>/hipgpu.dll did not load"),
        (r"No such file: 'D:\\my models\\new one'.", "No such file: '<path>'."),
        (r"on \\server\share\x, and then", "on <path>, and then"),
        ("clang -I/data/x/include -o ../out/a.so", "clang -I<path> -o <path>/a.so"),
        ("in /data/My Own/tmp/x now", "in <path> now"),
        ("from /known/libhipgpu.so", "from <path>/libhipgpu.so"),
        ("PATH=/a/b:/c/d", "PATH=<path>:<path>"),
        ("from https://me:pw@mirror.example/x", "from <url>"),
        ("see ~/notes/a.txt.", "see <path>."),
        (r"e:\Models\MINE\model.onnx", "<model>/model.onnx"),
        (f"/x/{USER}/lib{USER}.so by {USER.upper()}_2", "<path>/lib<user>.so by <user>_2"),
        ("open /dev/kfd, or /opt/rocm/lib/libamdhip64.so", None),
        ("12 tokens/s for google/gemma and/or 3 / 4, 1/2", None),
        ("an adapter of clients/acme/ckpt, which", "an adapter of <path>, which"),
        (r"of 'Big Client\\acme one'.", "of '<path>'."),
        ("base=acme/ckpt: no acme/config.json", "base=<path>: no <path>/config.json"),
        ("graphs: acme.onnx, model.onnx", "graphs: <path>, model.onnx"),
        ("in /data/acme-merger.json", "in <path>"),
        (
            """password=a;b=1 {"api_key": "c d"}""",
            """password=<secret>;b=1 {"api_key": <secret>}""",
        ),
        ("sent Bearer abc and hf_0123456789abcdefgh", "sent Bearer <secret> and <secret>"),
        ("KeyError: 7, max_new_tokens=5, eos_token_id: 2", None),
    ],
)
def test_what_is_redacted(as_someone, monkeypatch, text, redacted):
    monkeypatch.setenv("LIBRARY", "/known/libhipgpu.so")
    assert Redactor("E:/models/mine", public_names=["google/gemma"]).redact_text(text) == (
        redacted or text
    )


REDACTOR = Redactor()
WORDS = st.text("aé.'()_-", max_size=3).map("zq{}".format)
FOLDERS = st.lists(st.lists(WORDS, min_size=1, max_size=4).map(" ".join), min_size=1, max_size=4)


@settings(max_examples=500)
@given(
    st.sampled_from(["/", "C:\\", "\\\\", "~/", "../", "zq/"]),
    FOLDERS,
    st.sampled_from(["/", "\\", "\\\\"]),
    st.sampled_from(["{}", "in '{}'.", 'File "{}", line 3', "a={}:12", "({})", "[x] {}\nnext"]),
)
def test_no_folder_of_a_path_is_left(start, folders, separator, sentence):
    path = start + separator.join([*folders, "zq"])
    assert "zq" not in REDACTOR.redact_text(sentence.format(path))
