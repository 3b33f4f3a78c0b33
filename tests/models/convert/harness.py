"""Running converted packages in onnxruntime alone, so that the runtime cannot mask a fault."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import safetensors.numpy

from genloop_models.capabilities import Capabilities

DATA = Path(__file__).parents[2] / "data"
CHECKPOINTS = {
    path.parent.name: path.parent
    for folder in ("checkpoints", "families")
    for path in sorted((DATA / folder).glob("*/config.json"))
}
CPU = Capabilities("cpu")
GPU = Capabilities("gpu", activation_dtype="float16")
TOLERANCE = 1e-3

_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run(graph, feeds):
    """Run a graph on whichever of `feeds` it takes, and return its outputs by name."""
    typed = {i.name: np.asarray(feeds[i.name], _DTYPES[i.type]) for i in graph.get_inputs()}
    names = [output.name for output in graph.get_outputs()]
    return dict(zip(names, graph.run(None, typed), strict=True))


class PlainLoop:
    def __init__(self, package):
        self.model = json.loads((package / "genai_config.json").read_text())["model"]
        self.graphs = {
            part: session(package / self.model[part]["filename"])
            for part in ("decoder", "embedding", "vision")
            if part in self.model
        }

    def encode(self, pixel_values, pixel_position_ids):
        feeds = {"pixel_values": pixel_values, "pixel_position_ids": pixel_position_ids}
        return run(self.graphs["vision"], feeds)["image_features"]

    def logits(self, *steps, features=None):
        """Return all logits, [batch, tokens, vocabulary], for steps of [batch, tokens] ids."""
        batch, length, results = len(steps[0]), 0, []
        no_features = np.zeros((0, self.model["decoder"]["hidden_size"]))
        feeds = {"image_features": no_features if features is None else features}
        for past in self.graphs["decoder"].get_inputs():
            if past.name.startswith("past_key_values"):
                feeds[past.name] = np.zeros((batch, past.shape[1], 0, past.shape[3]))
            elif past.name.startswith("past."):
                feeds[past.name] = np.zeros((batch, *past.shape[1:]))
        for ids in steps:
            start, length = length, length + len(ids[0])
            feeds["input_ids"] = ids
            feeds["position_ids"] = [range(start, length)] * batch
            feeds["attention_mask"] = np.ones((batch, length))
            if "embedding" in self.graphs:
                feeds |= run(self.graphs["embedding"], feeds)
            outputs = run(self.graphs["decoder"], feeds)
            results.append(outputs.pop("logits").astype(np.float32))
            for past in ("past_key_values", "past"):
                feeds |= {name.replace("present", past): value for name, value in outputs.items()}
            feeds["image_features"] = no_features
        return np.concatenate(results, axis=1)

    def replay(self, case, features=None):
        """Return the logits that choose each of a case's tokens, fed back one at a time."""
        steps = [[case["prompt_ids"]], *([[token]] for token in case["generated_ids"][:-1])]
        return self.logits(*steps, features=features)[0, len(case["prompt_ids"]) - 1 :]


def expected(folder):
    """Return a folder's reference cases by name, and its arrays."""
    cases = json.loads((folder / "expected.json").read_text(encoding="utf-8"))["cases"]
    with np.load(folder / "expected.npz") as arrays:
        return {case["name"]: case for case in cases}, dict(arrays)


def sample_logits(package):
    """Return a package's logits for one fixed text, computed in one step."""
    ids = np.random.default_rng(0).integers(110, 500, (1, 40))
    return PlainLoop(package).logits(ids)[0]


def relative_error(actual, reference):
    return float(np.linalg.norm(actual - reference) / np.linalg.norm(reference))


def int8_matrices(*graphs):
    """Return the names of the matrices that these quantised graphs keep in 8 bits."""
    nodes = [node for graph in graphs for node in graph.graph if "bits" in node.attributes]
    assert len(nodes) > 4
    return {
        node.inputs[node.op_type == "MatMulNBits"].name.rpartition(".weight")[0]
        for node in nodes
        if node.attributes["bits"].value == 8
    }


def copy_of(name, parent):
    return Path(shutil.copytree(CHECKPOINTS[name], parent / name, copy_function=shutil.copyfile))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(checkpoint, edit):
    """Replace a checkpoint's tensors by `edit(tensors)`. NumPy cannot read bfloat16 ones."""
    path = checkpoint / "model.safetensors"
    tensors = {k: v.copy() for k, v in safetensors.numpy.load(path.read_bytes()).items()}
    path.write_bytes(safetensors.numpy.save(edit(tensors)))
