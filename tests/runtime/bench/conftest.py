import os

import pytest


@pytest.fixture
def in_workers(tmp_path, monkeypatch):
    """Has every Python process that starts from now on run some code first."""

    def install(code):
        (folder := tmp_path / "site").mkdir()
        (folder / "sitecustomize.py").write_text(code, "utf-8")
        paths = filter(None, (str(folder), os.environ.get("PYTHONPATH")))
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))

    return install
