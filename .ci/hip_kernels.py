"""hipRTC must compile every fused kernel at Gemma-4's real sizes, for RDNA 3, 3.5 and 4.

It fails on a warning, on a spilled register, and on more shared memory than a block may have.
Each size is compiled for each architecture, with the launch shapes in turn. --all takes every
combination, and three times as long.

    python .ci/hip_kernels.py FOLDER_OF_HIPRTC [--all]
"""

import argparse
import io
import json
import os
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import msgpack
from elftools.elf.elffile import ELFFile

from genloop.decoder.fused.model import build_launches, struct_layouts_for
from genloop.kernels import hip, hip_library
from genloop.kernels.library import translation_units
from genloop.providers.device import Device
from genloop.providers.table import PROVIDERS
from genloop.runtime.loading import LoadOptions, plan_model
from genloop_models.convert.graphs.graph import WEIGHT_FILE

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import real_sizes

# The multiprocessors of a Radeon 8060S, an RX 7900 XTX and an RX 9070 XT.
ARCHITECTURES = {"gfx1151": 20, "gfx1100": 48, "gfx1201": 32}
SHARED_BYTES = 64 << 10
MAX_LAUNCHES = {"26B-A4B": 300}  # In a step of one token.


def write_hole(weights, folder):
    """Planning reads no weights, so their file need take no room."""
    with (folder / WEIGHT_FILE).open("wb") as file:
        file.truncate(weights.nbytes)


def lowered(size, folder):
    """The struct layouts, the decoder's step program and its assistant's."""
    with patch.object(real_sizes, "_write_weights", write_hole):
        package = real_sizes.write_package(real_sizes.config_of(size), folder / size, "hip")
        drafter = real_sizes.write_drafter(size, folder / f"{size}-drafter", "hip")
    options = LoadOptions("hip", drafter=drafter)
    planned = plan_model(Device(PROVIDERS["hip"], "no device"), package, options)
    lowerings = planned.prepared.lowering, planned.drafter[0].lowering
    plan = planned.prepared.plan
    problems = [*plan.problems, *plan.image_problems, *(own.why_not for own in lowerings)]
    if any(problems):
        sys.exit(f"{size}: {next(filter(None, problems))}")
    return struct_layouts_for(plan), *(own.program for own in lowerings)


def resources(image):
    """What each kernel of a code object uses, from the note that the compiler leaves in it."""
    (note,) = ELFFile(io.BytesIO(image)).get_section_by_name(".note").iter_notes()
    return {own[".name"]: own for own in msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]}


def check(folder, size, architecture, shape, layouts, program, assistant):
    """Prints a line for the whole, and returns one for each problem."""
    shapes = hip.candidate_settings(ARCHITECTURES[architecture], SHARED_BYTES)
    settings, label = shapes[shape], f"{size}, {architecture}, {shape}"
    launches = build_launches(program, assistant, settings, layouts)
    kernels = {kernel.name: kernel for own in launches.values() for kernel in own.kernels}
    sources = {name: kernel.source for name, kernel in kernels.items()}
    ((source, names),) = translation_units(settings.threads, layouts, sources, 1)
    compiler = hip_library.open_compiler(folder)
    used = resources(hip.compile_hip(compiler, architecture, source, "-Wall", "-Werror")[0])
    problems = []
    for name in names:
        own, dynamic = used[name], kernels[name].shared_bytes if name in kernels else 0
        spills = own[".vgpr_spill_count"] + own[".sgpr_spill_count"]
        if spills or own[".private_segment_fixed_size"]:
            scratch = own[".private_segment_fixed_size"]
            problems.append(f"{name} spills {spills} registers, and has {scratch} bytes of scratch")
        if (shared := own[".group_segment_fixed_size"] + dynamic) > SHARED_BYTES:
            problems.append(f"{name} needs {shared:,} bytes of shared memory")
    count = len(launches[1].kernels) + 1  # With `begin`.
    if count > MAX_LAUNCHES.get(size, count):
        problems.append(f"a step has {count} launches")
    most = max(own[".vgpr_count"] for own in used.values())
    print(f"{label}: {len(names)} kernels, {most} registers, {count} launches a step", flush=True)
    return [f"{label}: {problem}" for problem in problems]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--sizes", nargs="+", default=json.loads(real_sizes.SIZES.read_text()))
    given = parser.parse_args()
    warnings.filterwarnings("ignore", "This provider routes experts")
    shapes, jobs = list(hip.candidate_settings(1, SHARED_BYTES)), []
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor() as pool:
        os.environ["GENLOOP_CACHE"] = scratch
        for turn, size in enumerate(given.sizes):
            programs = lowered(size, Path(scratch))
            for index, architecture in enumerate(ARCHITECTURES, turn):
                for shape in shapes if given.all else [shapes[index % len(shapes)]]:
                    jobs += [pool.submit(check, given.folder, size, architecture, shape, *programs)]
        problems = [problem for job in jobs for problem in job.result()]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
