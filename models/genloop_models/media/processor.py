"""What the runtime needs of each kind of media, to get from a source to its encoder's inputs."""

from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray


class EncoderInputs(NamedTuple):
    arrays: dict[str, NDArray[Any]]  # By the name of the graph's input. Each is a batch of one.
    tokens: int | None  # The rows of features that they should give, if that is known.


class Processor(Protocol):
    """A package's settings for one kind of media. A source is in any form that a prompt takes."""

    @property
    def max_tokens(self) -> int:
        """The most tokens that one source can become."""

    def least_tokens(self, source: Any) -> int:
        """The fewest tokens that this source can become, by its header. Nothing is decoded."""

    def encoder_inputs(self, source: Any) -> EncoderInputs:
        """Decode the source, and prepare it for the encoder."""
