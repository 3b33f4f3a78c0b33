"""The kinds of media that a prompt may hold, and what a package has for each."""

from typing import Literal, NamedTuple

MediaKind = Literal["image", "audio"]

# For each kind, the field of `Graphs` that names its encoder. Kinds are always taken in this order.
ENCODERS: dict[MediaKind, str] = {"image": "vision", "audio": "audio"}
# For each kind, the input of an embedding graph that takes its encoder's output.
FEATURE_INPUTS: dict[MediaKind, str] = {"image": "image_features", "audio": "audio_features"}


class MediaTokens(NamedTuple):
    """The token ids that stand for one kind of media. Each is None if it is not declared."""

    placeholder: int | None  # A row of features replaces its embedding.
    opener: int | None
    closer: int | None
