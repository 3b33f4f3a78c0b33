import io
import re
import sys

import pytest
from rich.console import Console

from genloop.cli.markdown import show_markdown
from support import copy_package, edit_json, forcing, package, shared_model

NAME = "gemma2-oga-gqa"


def saved_contents(path):
    return [message["content"] for message in shared_model(NAME).restore_chat(path).messages]


def test_commands_when_piped(cli, tmp_path):
    first, second = tmp_path / "first chat", tmp_path / "second"
    script = f'''/system Be brief.
        /set regex yes
        one
        """two
        lines"""
        three
        /undo
        /set regex no
        /retry
        /save "{first}"
        /reset
        /save {second}
        /load {first}
        four
        /think on
        /help
        /bye
        never sent'''
    status, printed, notes = cli(
        "chat", "-m", package(NAME), stdin=re.sub(r"\n +", "\n", script).encode("utf-16")
    )
    assert (status, printed.split()) == (0, ["yes", "yes", "yes", "no", "no"])
    assert saved_contents(first) == ["Be brief.", "one", "yes", "two\nlines", "no"]
    assert saved_contents(second) == ["Be brief."]
    assert all(
        text in notes for text in ("Thinking is on", "Loaded 5 messages", "/retry", "reused")
    )


def test_a_mistake_is_reported_and_the_chat_goes_on(cli):
    script = b"/undo\n/nope\n/set temprature 1\n/load absent\n/image a.png\n/usr/bin is a path\n"
    status, printed, notes = cli("chat", "-m", package(NAME), "--regex", "ok", stdin=script)
    assert (status, printed, notes.count("error: ")) == (1, "ok\n", 5)


def test_the_user_is_told_when_old_turns_go(cli, tmp_path):
    folder = copy_package(NAME, tmp_path / "model")
    edit_json(
        folder / "genai_config.json", lambda config: config["model"].update(context_length=100)
    )
    status, printed, notes = cli("chat", folder, "--regex", "ok", stdin=b"hello\n" * 12)
    assert (status, printed) == (0, "ok\n" * 12)
    assert "The context was full" in notes


def test_reasoning_is_dimmed_and_markdown_is_rendered_with_its_tags_kept():
    model, screen = shared_model(NAME), io.StringIO()
    output = "<|channel>thought\nhmm<channel|>**bold** <b>x</b> [red]\n\n```\na\n\nb\n```"
    stream = model.stream("hi", **forcing(model.encode(output, raw=True)[1:]))
    result = show_markdown(
        stream, Console(file=screen, force_terminal=True, color_system="standard", no_color=False)
    )
    assert result.reasoning == "hmm"
    assert all(
        text in screen.getvalue() for text in ("\x1b[2;3mhmm", "\x1b[1mbold\x1b[0m <b>x</b> [red]")
    )


def test_in_a_real_terminal(tmp_path, monkeypatch):
    pexpect = pytest.importorskip("pexpect")
    if sys.platform == "win32":
        pytest.skip("needs a pseudo-terminal")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    flags = "--provider", "cpu", "--threads", "1"
    arguments = ["-m", "genloop", "chat", str(package("moe-gqa")), *flags]
    terminal = pexpect.spawn(
        sys.executable, arguments, encoding="utf-8", timeout=60, dimensions=(30, 100)
    )

    def enter(keys, awaited):
        terminal.expect(">>>")
        terminal.send(keys + "\r")
        terminal.expect(awaited)
        return terminal.before

    enter("/set regex x\\x1b\\]0;title\\x07", "regex is")
    shown = enter("\x1b[200~pasted\rlines\x1b[201~", r"tokens/s.*context \d+/2,048")
    assert "x␛]0;title␇" in shown
    assert "\x1b]0;title" not in shown
    enter("/set regex (zq ){600}", "regex is")
    enter("helo\x1b[Dl", "zq zq zq")
    terminal.sendintr()
    terminal.expect(r"stopped\]")
    enter("/set regex ok", "regex is")
    enter("\x1b[A\x1b[A", "tokens/s")
    enter(f"/save {tmp_path / 'chat'}", "Saved")
    terminal.expect(">>>")
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 0
    contents = [
        m["content"] for m in shared_model("moe-gqa").restore_chat(tmp_path / "chat").messages
    ]
    assert contents[::2] == ["pasted\nlines", "hello", "hello"]
    assert 3 <= contents[3].count("zq") < 600
