"""The kinds of media that a prompt may hold, with the encoder and special tokens of each kind."""

from typing import Literal, NamedTuple

MediaKind = Literal["image", "audio"]

# For each kind, the field of `GraphPaths` that names its encoder. Kinds always go in this order.
ENCODER_FIELDS: dict[MediaKind, str] = {"image": "vision", "audio": "audio"}
# For each kind, the input of an embedding graph that takes its encoder's output.
FEATURE_INPUTS: dict[MediaKind, str] = {"image": "image_features", "audio": "audio_features"}


class MediaTokens(NamedTuple):
    """The ids of the special tokens that mark an image or an audio clip in a prompt.

    A field is None if the model's configuration does not declare that token.
    """

    placeholder: int | None  # One vector of the encoder's output replaces its embedding.
    opener: int | None
    closer: int | None
