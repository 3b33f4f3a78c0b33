"""A stand-in for AMD's HIP provider: a real onnxruntime plugin that computes on the CPU.

Register the library as `hipgpu` for the direct plugin, or as `AMDGPUExecutionProvider` for the
umbrella, which demands `profile=hip`, uses device id 1 and has no memory before its first session.

Like the real provider, it takes a whole graph or nothing, hands out memory that is not zeroed,
ignores some attributes, gives a GQA present its past's shape, rounds the activations of 4-bit
matmuls, and fails on ragged batches outside its fused kernel. It has the faults in src/faults.h
too, and takes nothing from genloop's own rules.

`with_runtime` also gives it HIP's runtime and hipRTC, which run the fused kernels' host build.

It differs in three ways. A mistake that would kill the process raises, and counts under `fatals`.
A graph that would be miscomputed gets outputs that are finite and wrong, but not the same wrong
ones. And attention is onnxruntime's CPU kernel, which raises on bad lengths, reads
`total_sequence_length`, accepts empty K and V, and zeroes the unused rows of a present that is not
its past.
"""

from hip_double.counters import Counters, Counts
from hip_double.library import build, with_runtime

__all__ = ["Counters", "Counts", "build", "with_runtime"]
