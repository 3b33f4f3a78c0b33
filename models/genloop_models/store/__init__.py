"""genloop's disk caches, and the files that a loaded model holds open.

conversions.py    caches checkpoints that were converted to ONNX, in converted/
graphs.py         caches optimised ONNX graphs and any new weight files, in graphs/
memos.py          caches other slow results, such as compiled kernels, in memos/
records.py        reads and writes the checksummed files that genloop's disk caches use
manifest.py       checks a folder's files against their recorded sizes and hashes
serialization.py  converts dataclasses to JSON and back
fingerprints.py   detects that a file or genloop's own code has changed
held.py           keeps a loaded model's files open
"""
