"""The KV-cache manager: buffers, windows, recurrent state, rewinds and batches. Internal.

A row is one position's keys or values. A group is the cache tensors that hold the same positions,
such as those of all sliding-window layers. A `Block` holds a group's buffers, with a slot for each
sequence. A `SequenceCache` is one sequence's rows in every group. A `BlockPool` allocates blocks.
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
