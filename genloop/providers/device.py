"""Creates onnxruntime sessions on one device, and refuses a silent fallback to the CPU."""

import ctypes
import logging
import os
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnxruntime as ort
import psutil

from genloop.kernels.gpu import Gpu
from genloop.providers.memory import DeviceTensor, MemoryLocation, wrap_as_ort_values
from genloop.providers.options import BOOLEAN_OPTIONS, INTEGER_OPTIONS, OPTIMIZATION_LEVELS
from genloop.providers.table import PROVIDERS, Provider
from genloop_kv import HostMemory, Memory
from genloop_models.errors import GenloopError, ModelError, OutOfMemoryError, ProviderError, warn
from genloop_models.files import cache_dir
from genloop_models.package.weights import HeldGraph, SerialisedGraph

logger = logging.getLogger("genloop")

_OUT_OF_MEMORY = re.compile(
    r"failed to allocate|alloc\w*[ _]failed|out of memory|bad.alloc|available memory of", re.I
)
# Shape arithmetic may fall back to the CPU. These operators may not.
_HEAVY_OPERATORS = re.compile(r"MatMul|Gemm|Attention|MoE|EPContext|Scatter")
_USE_BUFFERS_IN_PLACE = "session.use_external_initializer_file_buffers_directly"

_live_sessions: "weakref.WeakSet[object]" = weakref.WeakSet()


def _leak_sessions() -> None:
    """Keep a forked child from destroying the sessions that it inherits.

    A session's destructor waits for threads that the child lacks, so the child would hang at exit.
    """
    for session in _live_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leak_sessions)


def available_host_bytes() -> int:
    return int(psutil.virtual_memory().available)


def trim_heap() -> None:
    """Ask glibc to return freed heap memory to the system.

    Otherwise glibc keeps hundreds of MB that an onnxruntime session has freed.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def convert_ort_error(
    cause: BaseException, when: str, error_type: type[GenloopError]
) -> GenloopError:
    """Convert an onnxruntime exception to a genloop exception of the class `error_type`.

    If memory ran out, return an OutOfMemoryError instead. `when` is a phrase for the message, such
    as "to load the decoder".
    """
    detail = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|cpp|h):\d+ ", "", str(cause))
    if isinstance(cause, MemoryError) or _OUT_OF_MEMORY.search(detail):
        return OutOfMemoryError(
            f"Memory ran out {when}: {detail.strip():.300}. Use a shorter prompt, a smaller "
            "prefill_chunk or a lower precision, or free some memory."
        )
    return error_type(f"onnxruntime failed {when}: {detail.strip():.600}")


@dataclass(frozen=True)
class SessionConfig:
    """The options for an onnxruntime session, from the caller and from the model's files."""

    threads: int | None = None
    session_options: Mapping[str, str] = field(default_factory=dict)
    provider_options: Mapping[str, str] = field(default_factory=dict)
    profile_prefix: str = ""  # Where onnxruntime writes a profile of every run.
    # The keys of `session_options` that the caller set. These override the provider's defaults too.
    user_session_keys: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Device:
    """An execution provider's device, which creates onnxruntime sessions and KV cache memory."""

    provider: Provider
    description: str
    location: MemoryLocation = field(default_factory=MemoryLocation)
    free_bytes: Callable[[], int | None] = available_host_bytes
    # Called once a session exists: AMD's umbrella plugin (amdgpu-ep) cannot allocate before then.
    make_memory: Callable[["Device"], Memory] = lambda device: HostMemory(device.free_bytes)
    ep_device: Any = None  # onnxruntime's OrtEpDevice, if the provider is a plugin.
    forced_options: Mapping[str, str] = field(default_factory=dict)  # These override the user's.
    option_prefix: str = ""  # If set, provider options go in session entries with this prefix.
    is_hardware: bool = True  # False for a software adapter, which "auto" passes over.
    total_bytes: int | None = None  # Its memory, where that is known.
    # Set if weights and caches lie in different memories: it returns the free bytes for weights.
    free_weight_bytes: Callable[[], int | None] | None = None
    make_gpu: Callable[[], Gpu] | None = None  # Set if the fused kernels can run on the device.

    @property
    def copies_when_bound(self) -> bool:
        """Return whether onnxruntime copies an input when it is bound, rather than sharing it.

        True for an accelerator on which genloop cannot allocate memory. Inputs then stay in host
        memory, and binding uploads them, so they must be bound again before each forward pass.
        """
        return self is not HOST and self.location.kind == "cpu"

    @property
    def ort_name(self) -> str:
        return str(self.ep_device.ep_name) if self.ep_device else self.provider.ort_name

    def room_for_weights(self) -> int | None:
        return (self.free_weight_bytes or self.free_bytes)()

    def with_provider_options(self, options: Mapping[str, str]) -> "Device":
        """Return this device, with graph capture turned off if the user's `options` disable it.

        An example is `enable_cuda_graph=0`. Also warn about provider options that will be ignored.
        """
        if options and self.provider is HOST.provider:
            warn(f"The cpu provider has no options, so these are ignored: {', '.join(options)}.")
        for key, value in self.forced_options.items():
            if options.get(key, value) != value:
                warn(f"The provider option {key} is ignored: genloop sets it to {value}.")
        capture = self.provider.capture
        if capture and options.get(capture.option, "").lower() in ("0", "false"):
            return replace(self, provider=replace(self.provider, capture=None))
        return self

    def create_session(
        self,
        graph: SerialisedGraph,
        session_config: SessionConfig,
        capture: bool = False,
        extra_entries: Mapping[str, str] | None = None,
        shared_weights: Mapping[str, DeviceTensor] | None = None,
    ) -> ort.InferenceSession:
        """Create an onnxruntime session for a graph on this device.

        `capture` turns on graph capture, as in CUDA graphs. `extra_entries` are session config
        entries. `shared_weights` has weights that are already on the device. Those weights are read
        in place, so they must outlive the session.

        Raise ProviderError if a costly operator, such as MatMul, would fall back to the CPU.
        """
        on_host = self.provider is HOST.provider
        for name, value in self.provider.environment.items():
            os.environ.setdefault(name, value)
        settings = self._session_options(graph, session_config, extra_entries or {})
        mappings = graph.map_weights_if_moved() if isinstance(graph, HeldGraph) else {}
        if self.provider.needs_ascii_paths and isinstance(graph, HeldGraph):
            mappings = mappings or graph.map_weights_if_non_ascii()
        if mappings:
            buffers = list(mappings.values())
            settings.add_external_initializers_from_files_in_memory(
                list(mappings), buffers, list(map(len, buffers))
            )
            settings.add_session_config_entry(_USE_BUFFERS_IN_PLACE, "1")
        views = wrap_as_ort_values(shared_weights, self.location) if shared_weights else {}
        if not self.provider.capabilities.weights_as_inputs:
            for name, view in views.items():
                settings.add_initializer(name, view)
        options = {**self.provider.options, **session_config.provider_options}
        if self.provider.capture:
            options[self.provider.capture.option] = str(int(capture))
        if self.option_prefix:
            for key in options.keys() - {"profile"}:
                settings.add_session_config_entry(self.option_prefix + key, options[key])
            options = {}
        options |= self.forced_options
        if not on_host:
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            if self.ep_device:
                settings.add_provider_for_devices([self.ep_device], options)
            providers = None if self.ep_device else [(self.ort_name, options)]
            session = ort.InferenceSession(
                graph.content, settings, providers, enable_fallback=False
            )
        except Exception as cause:
            when = f"to load {graph.name} on {self.provider.name}"
            error_type = ModelError if on_host else ProviderError
            raise convert_ort_error(cause, when, error_type) from cause
        session.weight_views = mappings, views  # They must last as long as the session.
        _live_sessions.add(session)
        if isinstance(graph, HeldGraph):
            if not mappings and graph.map_weights_if_moved():  # The files moved while it loaded.
                del session
                return self.create_session(
                    graph, session_config, capture, extra_entries, shared_weights
                )
            for file in graph.files.values():
                file.is_mapped |= on_host
        if not on_host:
            self._refuse_fallback(session, graph.name)
        return session

    def new_binding(self, session: ort.InferenceSession) -> ort.IOBinding:
        """Create an IOBinding for a session.

        Some providers share weights between sessions by taking the weights as graph inputs. Those
        inputs are already bound in the result.
        """
        binding = session.io_binding()
        if self.provider.capabilities.weights_as_inputs:
            for name, view in session.weight_views[1].items():
                binding.bind_ortvalue_input(name, view)
        return binding

    def tuned_matmul_entries(self, session_config: SessionConfig) -> dict[str, str]:
        """Return the session config entries that turn on autotuning of quantised matmuls.

        Entries that `session_config` already sets are left out.
        """
        provider = self.provider
        entries = {
            **provider.tuned_matmul_entries,
            provider.tuning_folder_entry: str(cache_dir() / "kernels"),
        }
        already_set = session_config.session_options
        return {key: value for key, value in entries.items() if key not in already_set}

    def _session_options(
        self,
        graph: SerialisedGraph,
        session_config: SessionConfig,
        extra_entries: Mapping[str, str],
    ) -> ort.SessionOptions:
        settings = ort.SessionOptions()
        settings.log_severity_level = 4  # Failures are raised; logging them too would say it twice.
        settings.enable_mem_pattern = False  # A pattern is kept for every shape ever seen.
        config = {}
        for key, value in session_config.session_options.items():
            if key in BOOLEAN_OPTIONS:
                setattr(settings, key, value == "1")
            elif key in INTEGER_OPTIONS and value.isdecimal():
                setattr(settings, key, min(int(value), 4 if "log" in key else os.cpu_count() or 1))
            elif key == "graph_optimization_level" and value in OPTIMIZATION_LEVELS:
                settings.graph_optimization_level = OPTIMIZATION_LEVELS[value]
            elif "." in key:
                config[key] = value
        if session_config.profile_prefix:
            settings.enable_profiling = True
            settings.profile_file_prefix = session_config.profile_prefix
        if session_config.threads:
            settings.intra_op_num_threads = session_config.threads
        config["session.model_external_initializers_file_folder_path"] = graph.data_root
        if graph.compiled:
            config["ep.context_file_path"] = os.path.join(graph.data_root, "model.onnx")  # noqa: PTH118
        defaults = self.provider.session_entries
        config |= {key: defaults[key] for key in defaults.keys() - session_config.user_session_keys}
        for key, value in {**config, **extra_entries}.items():
            settings.add_session_config_entry(key, value)
        return settings

    def _refuse_fallback(self, session: ort.InferenceSession, graph_name: str) -> None:
        if session.get_providers()[0] == HOST.ort_name:
            raise ProviderError(
                f"The {self.provider.name} provider did not start, usually because one of its "
                f"libraries is missing. Install: {self.provider.install_hint}."
            )
        left = {
            node.op_type
            for part in session.get_provider_graph_assignment_info()
            if part.ep_name == HOST.ort_name
            for node in part.get_nodes()
        }
        if heavy := sorted(filter(_HEAVY_OPERATORS.search, left)):
            raise ProviderError(
                f"The {self.provider.name} provider cannot run {', '.join(heavy)} in "
                f"{graph_name}, which would fall back to the CPU. Leave rewrites on, convert the "
                "checkpoint for this provider, or choose provider='cpu'."
            )
        if left:
            logger.debug("%s computes these on the host: %s", graph_name, ", ".join(sorted(left)))


HOST = Device(PROVIDERS["cpu"], "the CPU", total_bytes=psutil.virtual_memory().total)
