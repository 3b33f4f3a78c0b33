"""Recognising the shelves of genloop 0.1, which kept no record of what they were made from."""

import hashlib
from itertools import product
from pathlib import Path

_PRECISIONS = ("fp32", "fp16", "int8", "int4")
_RECIPE_FIELDS = ("float32", "float16"), ("grouped", "swiglu_int4", "dense"), (True, False)


def shelf_names(checkpoint: Path) -> list[str]:
    """Every name that a shelf of this checkpoint could have: a hash of its path and a recipe."""
    names, folder = [], checkpoint.resolve()
    for precision, dtype, experts, has_attention in product(_PRECISIONS, *_RECIPE_FIELDS):
        recipe = f"Recipe({precision=}, {dtype=}, {experts=}, {has_attention=})"
        key = hashlib.sha256(f"({folder!a}, {recipe})".encode()).hexdigest()[:16]
        names.append(f"{precision}-{key}")
    return names
