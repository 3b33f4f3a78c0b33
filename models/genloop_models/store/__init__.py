"""genloop's disk caches, and the files that a loaded model holds open.

conversions.py    converted/: checkpoints as packages, each checked against its manifest
graphs.py         graphs/: what planning made of a package, with any merged weights
memos.py          memos/: other slow results, such as compiled kernels
records.py        the checksummed files in which all of these, and choices/, hub/ and
                  verdicts/, are stored
serialization.py  dataclasses to JSON and back
fingerprints.py   telling that a file or genloop's own code has changed
"""
