"""The KV cache manager, which allocates, batches, rewinds and saves caches. Internal.

    row      One token's keys or values.
    group    The layers that keep the same tokens, such as all the sliding-window layers.
    `Block`  The buffers of one group, for one sequence or a batch. It is not a PagedAttention page.

A `SequenceCache` is one sequence's cache in every group. A `BlockPool` allocates the blocks.
"""

from genloop_kv.batch import gather_batch
from genloop_kv.block import Block, GroupSpec, RowLocation, TensorSpec
from genloop_kv.cache import CacheStats, GroupView, SequenceCache
from genloop_kv.memory import STORAGE_TYPES, Buffer, HostMemory, Memory, StridedRows
from genloop_kv.pool import BlockPool, CacheTooLargeError, bytes_needed, max_length_within
from genloop_kv.retention import (
    FullRetention,
    GraphWindowRetention,
    Retention,
    StateRetention,
    WindowRetention,
)
from genloop_kv.storing import SavedRows

__all__ = [
    "STORAGE_TYPES",
    "Block",
    "BlockPool",
    "Buffer",
    "CacheStats",
    "CacheTooLargeError",
    "FullRetention",
    "GraphWindowRetention",
    "GroupSpec",
    "GroupView",
    "HostMemory",
    "Memory",
    "Retention",
    "RowLocation",
    "SavedRows",
    "SequenceCache",
    "StateRetention",
    "StridedRows",
    "TensorSpec",
    "WindowRetention",
    "bytes_needed",
    "gather_batch",
    "max_length_within",
]
