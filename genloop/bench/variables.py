"""Selects the environment variables to record in benchmark results.

Results may be published, so only known execution provider settings are recorded. Matching on a
prefix such as `HIP` or `CUDA` would also leak private variables like `HIPAA_DB` and `CUDA_LICENSE`.
"""

import re
from collections.abc import Mapping

_PROVIDER_VARIABLES = frozenset(
    """AMD_SERIALIZE_COPY AMD_SERIALIZE_KERNEL CUDA_CACHE_DISABLE CUDA_DEVICE_MAX_CONNECTIONS
    CUDA_DEVICE_ORDER CUDA_FORCE_PTX_JIT CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING
    CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL GPU_MAX_HW_QUEUES HIP_FORCE_DEV_KERNARG
    HIP_HOST_COHERENT HIP_LAUNCH_BLOCKING HIP_VISIBLE_DEVICES HSA_ENABLE_INTERRUPT HSA_ENABLE_SDMA
    HSA_NO_SCRATCH_RECLAIM HSA_OVERRIDE_GFX_VERSION HSA_XNACK MIOPEN_FIND_MODE NVIDIA_TF32_OVERRIDE
    OMP_DYNAMIC OMP_NUM_THREADS OMP_PLACES OMP_PROC_BIND OMP_WAIT_POLICY ROCBLAS_USE_HIPBLASLT
    ROCR_VISIBLE_DEVICES""".split()
)
# Providers keep adding settings with these prefixes. One is recorded only if its value is on, off
# or a small number, which can give nothing away.
_TOGGLE_NAME = re.compile(r"(HIPDNN_EP|MIGRAPHX|MIOPEN|MORPHIZEN|ORT)_\w+")
_TOGGLE_VALUE = re.compile(r"[0-9]{1,4}|true|false|on|off", re.I)
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|(key|token(?!_id)|auth)(?![a-z])"
    r"|(?<![a-z])(pass|pin)(?![a-z])",
    re.I,
)


def provider_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables in `environment` that configure a provider and are safe to publish."""
    return {
        name: value
        for name, value in sorted(environment.items())
        if name in _PROVIDER_VARIABLES or _is_toggle(name, value)
    }


def is_secret_name(name: str) -> bool:
    """Return whether a name suggests a secret, as `DB_PASSWORD` and `apikey` do."""
    return bool(_SECRET_NAME.search(name))


def _is_toggle(name: str, value: str) -> bool:
    has_form = _TOGGLE_NAME.fullmatch(name) and _TOGGLE_VALUE.fullmatch(value)
    return bool(has_form) and not is_secret_name(name)
