"""Windows refuses to delete, rename or replace a file that is open."""

import threading

import pytest

from genloop import GenloopError
from genloop_models import files, in_use
from open_files import opened


def test_a_replacement_waits_for_a_scanner(tmp_path):
    (path := tmp_path / "record").write_text("old")
    with opened(path) as close, files.atomic_path(path) as scratch:
        scratch.write_text("new")
        threading.Timer(0.3, close).start()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("new", [path])


@pytest.mark.usefixtures("impatient")
def test_a_file_that_stays_open_is_unchanged(tmp_path):
    (path := tmp_path / "record").write_text("old")
    with opened(path), pytest.raises(PermissionError), files.atomic_path(path) as scratch:
        scratch.write_text("new")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_other_failures_are_not_waited_for(tmp_path):
    attempts = []
    with pytest.raises(FileNotFoundError):
        in_use.retry_while_in_use(lambda: attempts.append(1) or (tmp_path / "absent").unlink())
    assert attempts == [1]


def test_a_finished_folder_waits_for_a_scanner(tmp_path):
    with files.scratch_folder(tmp_path / "model") as content:
        (content / "weights").write_text("finished")
        with opened(content / "weights") as close:
            threading.Timer(0.3, close).start()
            files.publish_folder(content, tmp_path / "model")
    assert (tmp_path / "model" / "weights").read_text() == "finished"
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


@pytest.mark.usefixtures("impatient")
def test_a_finished_folder_that_cannot_be_moved_is_kept(tmp_path):
    with pytest.raises(GenloopError) as raised, files.scratch_folder(tmp_path / "model") as content:
        (content / "weights").write_text("finished")
        with opened(content / "weights"):
            files.publish_folder(content, tmp_path / "model")
    with files.scratch_folder(tmp_path / "model"):  # The next writer clears away abandoned ones.
        assert (content / "weights").read_text() == "finished"
    assert f"It is kept in {content}" in str(raised.value)
