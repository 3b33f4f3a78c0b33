"""The KV-cache manager: buffers, windows, recurrent state, rewinds and batches. Internal.

A row is one position's keys or values. A group is the cache tensors that hold the same positions,
such as those of all sliding-window layers. A `Block` holds a group's buffers, with a slot for each
sequence. A `Cache` is one sequence's rows in every group, and a `Pool` allocates the blocks.
"""

from genloop_kv.batch import gather_batch
from genloop_kv.block import Block, GroupSpec, Place, TensorSpec
from genloop_kv.cache import Cache, CacheStats, View
from genloop_kv.memory import STORAGE_TYPES, Buffer, HostMemory, Memory, Rows
from genloop_kv.pool import CacheTooLargeError, Pool, bytes_needed, longest_within
from genloop_kv.retention import Full, GraphWindow, RecurrentState, Retention, Window
from genloop_kv.storing import SavedRows

__all__ = [
    "STORAGE_TYPES",
    "Block",
    "Buffer",
    "Cache",
    "CacheStats",
    "CacheTooLargeError",
    "Full",
    "GraphWindow",
    "GroupSpec",
    "HostMemory",
    "Memory",
    "Place",
    "Pool",
    "RecurrentState",
    "Retention",
    "Rows",
    "SavedRows",
    "TensorSpec",
    "View",
    "Window",
    "bytes_needed",
    "gather_batch",
    "longest_within",
]
