"""genloop's disk caches, and the files that a loaded model holds open.

conversions.py    caches checkpoints that were converted to ONNX, in converted/
graphs.py         caches rewritten ONNX graphs and their merged weights, in graphs/
memos.py          caches other slow results, such as compiled kernels, in memos/
records.py        reads and writes the checksummed files of these caches, and of the cache
                  folders choices/, hub/ and verdicts/
manifest.py       checks a folder's files against their recorded sizes and hashes
serialization.py  converts dataclasses to JSON and back
fingerprints.py   detects that a file or genloop's own code has changed
held.py           keeps a loaded model's files open
"""
