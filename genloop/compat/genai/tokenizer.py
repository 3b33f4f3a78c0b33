"""onnxruntime-genai's `Tokenizer` and `TokenizerStream`, on top of genloop's tokenizer."""

import codecs
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.compat.genai.config import Model
from genloop.compat.genai.unsupported import PartlySupported, raise_unsupported
from genloop.frontend import checked_token_ids
from genloop.text.templates.template import ChatTemplate
from genloop_models.errors import ArgumentError


class PaddedTokenArray(np.ndarray[Any, np.dtype[np.int32]]):
    """A NumPy array with `as_numpy`, so that it can stand in for onnxruntime-genai's `Tensor`."""

    def as_numpy(self) -> NDArray[np.int32]:
        return np.asarray(self)


class Tokenizer(PartlySupported):
    def __init__(self, model: Model) -> None:
        self._codec = model.require_codec("a Tokenizer")
        self._tokenizer, structure = self._codec.tokenizer, self._codec.chat_format
        self._skips_special, self._adds_bos, self._template_kwargs = True, False, dict[str, Any]()
        self.eos_token_ids = np.array(sorted(model.handle.stop_ids), np.int32)
        self.bos_token_id, self.pad_token_id = self._codec.bos_id, pad_id(model)
        dialect, reasoning = structure.call_format.dialect, structure.reasoning
        markers = dialect.opener, dialect.closer, reasoning.opener, reasoning.closer
        self.bot_token_id, self.eot_token_id, self.bor_token_id, self.eor_token_id = map(
            self._tokenizer.token_to_id, markers
        )

    def update_options(self, **options: Any) -> None:
        for name, value in options.items():
            if name == "skip_special_tokens":
                self._skips_special = str(value).lower() in ("true", "1")
            elif name == "add_special_tokens":
                self._adds_bos = str(value).lower() in ("true", "1")
            elif name == "chat_template_kwargs":
                self._template_kwargs = json.loads(value) if isinstance(value, str) else dict(value)
            else:
                raise_unsupported(f"The option {name}", "onnxruntime-extensions' tokenizer")

    def encode(self, text: str) -> NDArray[np.int32]:
        ids = self._codec.encode_text(text) if self._adds_bos else self._tokenizer.encode(text)
        return np.array(ids, np.int32)

    def encode_batch(self, texts: Sequence[str]) -> PaddedTokenArray:
        rows = [self.encode(text) for text in texts]
        batch = np.full((len(rows), max(map(len, rows), default=0)), self.pad_token_id, np.int32)
        for padded, row in zip(batch, rows, strict=True):
            padded[: len(row)] = row
        return batch.view(PaddedTokenArray)

    def decode(self, ids: Any) -> str:
        checked = checked_token_ids(np.ravel(ids), self._tokenizer.vocab_size)
        return self._tokenizer.decode(checked, self._skips_special)

    def decode_batch(self, rows: Any) -> list[str]:
        return [self.decode(row) for row in rows]

    def to_token_id(self, token: str) -> int:
        if (found := self._tokenizer.token_to_id(token)) is None:
            raise ArgumentError(f"{token!r:.60} is not a token of this model.")
        return found

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes of a token's text.

        A special token gives no bytes while the option `skip_special_tokens` is on.
        """
        (token,) = checked_token_ids(np.ravel(token), self._tokenizer.vocab_size)
        is_hidden = self._skips_special and token in self._tokenizer.special_tokens
        return b"" if is_hidden else self._tokenizer.token_bytes(token)

    def create_stream(self) -> "TokenizerStream":
        return TokenizerStream(self)

    def apply_chat_template(
        self,
        messages: str,
        *,
        template_str: str | None = None,
        tools: str | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        given = template_str and ChatTemplate(
            {"default": template_str}, "template_str", self._codec.named_tokens
        )
        if not (template := given or self._codec.template):
            raise ArgumentError("This model has no chat template. Pass one as template_str.")
        try:
            parsed = json.loads(messages), json.loads(tools or "null")
        except ValueError as cause:
            raise ArgumentError(f"messages and tools must be JSON text: {cause}") from None
        return template.render(*parsed, add_generation_prompt, **self._template_kwargs)


class TokenizerStream:
    """Decodes one token at a time, and holds back the bytes of an incomplete character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def decode(self, token: int) -> str:
        return self._utf8_decoder.decode(self._tokenizer.token_bytes(token))


def pad_id(model: Model) -> int:
    """Return the id of the token that pads a batch.

    If the model's configuration declares no padding token, the lowest stop token id is used.
    """
    declared = model.handle.package.pad_id
    return min(model.handle.stop_ids, default=0) if declared is None else declared
