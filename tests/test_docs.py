"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image

from support import DATA, package

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STAND_INS = {
    "path/to/adapter": (DATA / "adapters" / "edge-dora").as_posix(),
    "google/gemma-4-E4B-it": (DATA / "audio" / "edge").as_posix(),
    "path/to/model.gguf": (DATA / "gguf" / "gemma4-moe-Q4_0" / "model.gguf").as_posix(),
    "path/to/model": package("gemma2-oga-gqa").as_posix(),
    "google/gemma-4-E2B-it-qat-q4_0-gguf": (DATA / "gguf" / "gemma4-moe-Q4_0").as_posix(),
    "google/gemma-4-E2B-it-assistant": (DATA / "assistants" / "edge").as_posix(),
    "google/gemma-4-E2B-it": (DATA / "checkpoints" / "gemma4-edge").as_posix(),
}
# These need an AMD GPU and a checkpoint of 9 GiB.
NOT_RUN = ("genloop compile", "genloop convert e2b")


def examples(page):
    text = page.read_text("utf-8")
    for name, stand_in in STAND_INS.items():
        text = text.replace(name, stand_in)
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)


def start_server(arguments, stack):
    command = [sys.executable, "-m", "genloop", *arguments, "--port", "0"]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    return next(m[0] for line in process.stderr if (m := re.search(r"127.0.0.1:\d+", line)))


@pytest.mark.usefixtures("default_model", "oga")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (48, 48), "green").save("photo.jpg")
    shutil.copy(DATA / "audio" / "b.wav", "clip.wav")
    lines = "".join(code for kind, code in examples(page) if kind == "json")
    Path("prompts.jsonl").write_text(lines, "utf-8")
    names, address = {}, ""
    with ExitStack() as stack:
        for kind, code in examples(page):
            if kind == "python":
                exec(code.replace("127.0.0.1:8000", address), names)
            for line in re.findall(r"genloop \w+.*", code) if kind == "sh" else []:
                arguments = shlex.split(line)[1:]
                if arguments[0] == "serve":
                    address = start_server(arguments, stack)
                elif not line.startswith(NOT_RUN):
                    status, _, notes = cli(*arguments, stdin=b"/set max_new_tokens 4\nHello\n")
                    assert status == 0, notes


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ]
