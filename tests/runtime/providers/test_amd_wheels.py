"""The manual's steps for AMD's wheels, and `doctor`'s, run by pip on wheels that stand in for them.

The stand-ins have the names and the layout of ROCm/hip-ep 0.5.1's, and no native code.
"""

import json
import locale
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from types import SimpleNamespace

import onnxruntime

from genloop.providers import plugins, wheels

MANUAL = (Path(__file__).parents[3] / "docs" / "amd.md").read_text("utf-8")
PACKAGE = """
import os
def get_library_path(): return os.path.join(os.path.dirname(__file__), "amdgpu-ep.dll")
"""
AMD = {
    "onnxruntime_directml-1.27.0": {"onnxruntime/__init__.py": "BUILD = 'AMD'"},
    "onnxruntime_ep_amdgpu-0.5.1": {
        "onnxruntime_ep_amdgpu/__init__.py": PACKAGE,
        "onnxruntime_ep_amdgpu/amdgpu-ep.dll": "",
    },
    "onnxruntime_ep_hip-0.5.1": {
        "onnxruntime_ep_hip/__init__.py": "",
        "onnxruntime_ep_amdgpu/hipgpu.dll": "",
    },
    "onnxruntime_genai_directml-0.14.1": {"onnxruntime_genai/__init__.py": ""},
}
PYPI = {
    "onnxruntime-1.32.0": {"onnxruntime/__init__.py": "BUILD = 'PyPI'"},
    "onnxruntime_ep_amdgpu-0.0.0": {},
}
# The environment has no genloop, so the one module that examines wheels is run by its path.
LOOK = """
import json, runpy, sys
try:
    import onnxruntime
    build, error = onnxruntime.BUILD, None
except (ImportError, AttributeError) as cause:
    build, error = None, cause
print(json.dumps({"build": build, "problems": runpy.run_path(sys.argv[1])["find_problems"](error)}))
"""


def write_wheels(folder, contents):
    folder.mkdir(parents=True)
    for stem, files in contents.items():
        name, version = stem.split("-")
        info = f"{stem}.dist-info"
        files = files | {
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        record = f"{info}/RECORD"
        files[record] = "".join(f"{path},,\n" for path in (*files, record))
        with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)


class Environment:
    """An activated virtual environment, in which installing genloop has brought PyPI's runtime."""

    def __init__(self, folder):
        self.folder = folder
        write_wheels(folder / "pypi", PYPI)
        write_wheels(folder / "release" / "wheels", AMD)
        archive = folder / re.search(r"hipep_[\w.]+\.zip", MANUAL)[0]
        zipfile.main(["-c", str(archive), str(folder / "release" / "wheels")])
        venv.create(folder / "venv", with_pip=True)
        paths = sysconfig.get_paths("venv", vars={"base": folder / "venv"})
        self.scripts, self.site = Path(paths["scripts"]), Path(paths["purelib"])
        self.from_pypi("onnxruntime")

    def python(self, *arguments):
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "PYTHON"))}
        variables["PATH"] = f"{self.scripts}{os.pathsep}{variables['PATH']}"
        variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        command = [self.scripts / "python", *arguments]
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def from_pypi(self, name):
        options = "--no-index", "--find-links", "pypi", "--force-reinstall"
        self.python("-m", "pip", "install", *options, name)

    def follow(self, text):
        """Run each line that is a command of Python's, but for the one that installs genloop."""
        lines = re.findall(r"^ *python (-m .*)", text, re.M)
        assert lines
        for line in (line for line in lines if line != "-m pip install ."):
            self.python(*shlex.split(line))

    def state(self):
        """Whose onnxruntime this is, and the problems that `doctor` would print."""
        found = json.loads(self.python("-c", LOOK, wheels.__file__))
        return found["build"], found["problems"]


def test_the_manuals_steps_work_and_doctors_commands_mend_each_mistake(tmp_path, monkeypatch):
    here = Environment(tmp_path)
    assert here.state() == ("PyPI", [])
    here.follow(re.search(r"## Install on Windows.*?```bat\n(.*?)```", MANUAL, re.S)[1])
    assert here.state() == ("AMD", [])

    def uninstall(name):
        here.python("-m", "pip", "uninstall", "-y", name)

    for mistakes, symptom in (
        ([(here.from_pypi, "onnxruntime")], "overwrite each other"),
        ([(here.from_pypi, "onnxruntime"), (uninstall, "onnxruntime")], "onnxruntime is broken"),
        ([(here.from_pypi, "onnxruntime-ep-amdgpu")], "0.0.0 is an empty placeholder"),
        ([(uninstall, "onnxruntime-ep-hip")], "a second wheel, onnxruntime-ep-hip,"),
        ([(uninstall, "onnxruntime-ep-amdgpu")], "a second wheel, onnxruntime-ep-amdgpu,"),
    ):
        for make, name in mistakes:
            make(name)
        [problem] = here.state()[1]
        assert symptom in problem
        here.follow(problem)
        assert here.state() == ("AMD", [])

    monkeypatch.delenv("AMDGPU_EP_PATH", raising=False)
    monkeypatch.syspath_prepend(here.site)
    try:
        library = plugins.find_hip_library()
    finally:
        sys.modules.pop("onnxruntime_ep_amdgpu", None)
    assert library.samefile(here.site / "onnxruntime_ep_amdgpu" / "amdgpu-ep.dll")


def test_doctor_fails_on_the_placeholder_and_shows_its_version(cli, tmp_path, monkeypatch):
    write_wheels(tmp_path / "pypi", PYPI)
    with zipfile.ZipFile(next(tmp_path.glob("pypi/*amdgpu*"))) as wheel:
        wheel.extractall(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    status, printed, _ = cli("doctor")
    assert (status, "empty placeholder" in printed) == (1, True)
    assert re.search(r"^onnxruntime-ep-amdgpu +0\.0\.0$", printed, re.M)


def test_a_plugin_is_found_in_a_folder_whose_name_is_not_ascii(tmp_path, monkeypatch):
    (library := tmp_path / "José-amdgpu-ep.dll").touch()

    class Device:
        device = SimpleNamespace(type=onnxruntime.OrtHardwareDeviceType.GPU)

        @property
        def ep_metadata(self):
            """As onnxruntime 1.27 gives it on a Western European Windows."""
            return {"library_path": str(library).encode("cp1252").decode()}

    devices = [Device()]
    monkeypatch.setattr(locale, "getencoding", lambda: "cp1252")
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: devices)
    assert plugins.plugin_devices(library, "amdgpu") == devices
