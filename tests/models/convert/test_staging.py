"""A finished conversion is not lost when a virus scanner keeps its files open."""

from contextlib import ExitStack

import pytest

from genloop import GenloopError
from genloop_models.convert.staging import staged_folder
from open_files import opened


@pytest.mark.usefixtures("impatient")
def test_a_conversion_whose_files_stay_open_is_kept(tmp_path):
    with (
        ExitStack() as scanner,
        pytest.raises(GenloopError, match="It is kept in"),
        staged_folder(tmp_path / "model") as package,
    ):
        (package / "weights").write_text("finished")
        scanner.enter_context(opened(package / "weights"))
    assert (package / "weights").read_text() == "finished"
