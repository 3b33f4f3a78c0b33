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
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Tiny models take the place of these names. A name comes before any name that it begins with.
STAND_INS = {
    "path/to/adapter": DATA / "adapters" / "edge-dora",
    "path/to/model": package("gemma2-oga-gqa"),
    "ollama:gemma4:e4b": DATA / "gguf" / "gemma4-moe-Q4_0" / "model.gguf",
    "google/gemma-4-E4B-it": DATA / "audio" / "edge",
    "google/gemma-4-E2B-it-qat-q4_0-gguf": DATA / "gguf" / "gemma4-moe-Q4_0",
    "google/gemma-4-E2B-it-assistant": DATA / "assistants" / "edge",
    "google/gemma-4-E2B-it": DATA / "checkpoints" / "gemma4-edge",
}
# These flags are added to a command, so that it ends quickly.
BRIEFLY = {
    "generate": ["--max-new-tokens", "4"],
    "bench": ["-l", "16", "-g", "4", "-r", "1", "-w", "0"],
}
# These commands need AMD's provider, its results or onnxruntime-genai, so only their flags are
# checked.
NOT_RUN = re.compile(r"^(?!inspect).*--provider hip|libhipgpu|^compare ab\.json|--baseline")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    """Return the language and the code of each fenced block, with stand-ins for its models."""
    text = page.read_text("utf-8")
    for name, stand_in in STAND_INS.items():
        text = text.replace(name, stand_in.as_posix())
    return re.findall(r"^```(python|sh|bat|jsonl)\n(.*?)^```", text, re.M | re.S)


def start_server(arguments, stack):
    command = [sys.executable, "-m", "genloop", *arguments, "--port", "0"]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    return next(m[0] for line in process.stderr if (m := re.search(r"127.0.0.1:\d+", line)))


@pytest.mark.usefixtures("default_model")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name_of)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    if page.name == "storage.md":  # Its `pull` and `rm` would change what other tests load.
        monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (48, 48), "green").save("photo.jpg")
    shutil.copy(DATA / "audio" / "b.wav", "clip.wav")
    lines = "".join(code for kind, code in examples(page) if kind == "jsonl")
    Path("prompts.jsonl").write_text(lines, "utf-8")
    names, address = {}, ""
    with ExitStack() as stack:
        for kind, code in examples(page):
            if kind == "python":
                exec(code.replace("127.0.0.1:8000", address), names)
                continue
            for line in re.findall(r"genloop (\w[^>\n]*)", code):
                arguments = shlex.split(line)
                if arguments[0] == "serve":
                    address = start_server(arguments, stack)
                    continue
                more = ["--help"] if NOT_RUN.search(line) else BRIEFLY.get(arguments[0], [])
                status, _, notes = cli(*arguments, *more, stdin=b"/set max_new_tokens 4\nHello\n")
                assert status == 0, notes


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def links(page):
    """Return the file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_a_table_of_contents_lists_every_page():
    contents = ROOT / "README.md", ROOT / "docs" / "internals" / "README.md"
    listed = {target for page in contents for target, _ in links(page)}
    assert [name_of(page) for page in PAGES[1:] if page.resolve() not in listed] == []
