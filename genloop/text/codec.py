"""Encodes prompts with a model's tokenizer and chat template."""

from functools import cached_property
from itertools import accumulate

from genloop.text import tokenizer as tokenizing
from genloop.text.messages import Message
from genloop.text.structure import ParsingChatFormat
from genloop.text.templates.rendering import PromptRenderer, RenderOptions
from genloop.text.templates.template import ChatTemplate
from genloop_models.errors import ArgumentError, TooLongError
from genloop_models.files import has_file
from genloop_models.package.package import Package
from genloop_models.package.section import Section

MAX_PROMPT_CHARACTERS = 16 << 20
_MAX_CHARS_PER_TOKEN = 128  # Far more than any text has on average.
_MIN_TOKEN_LIMIT = 1 << 19  # `check_token_limit` allows this many, however short the context is.
_PIECE_CHARACTERS = 1 << 15  # `check_token_limit` encodes this many at a time.

# These tokens stop generation in any model that has them. The chat template may add another.
_END_OF_TURN_TOKENS = (
    "<turn|>",
    "<|tool_response>",
    "<end_of_turn>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
)


class TextCodec:
    """A model's tokenizer and chat template, which together turn a prompt into token ids."""

    def __init__(self, package: Package, vocab_size: int) -> None:
        folder = package.folder
        context_length = package.context_length or MAX_PROMPT_CHARACTERS
        self._max_characters = min(context_length * _MAX_CHARS_PER_TOKEN, MAX_PROMPT_CHARACTERS)
        self._max_tokens = max(2 * (package.context_length or 0), _MIN_TOKEN_LIMIT)
        self._config = Section.read(folder, "tokenizer_config.json")
        listed = self._config.values.get("added_tokens_decoder")
        self.tokenizer = tokenizing.Tokenizer(folder, vocab_size, listed)
        token_map = Section.read(folder, "special_tokens_map.json")
        self.named_tokens = _named_tokens(token_map, self._config)
        added = self.tokenizer.added_tokens
        if package.bos_id in added and "bos_token" not in self._config.values:
            self.named_tokens.setdefault("bos_token", added[package.bos_id or 0])
        self.template = ChatTemplate.load(folder, self._config, self.named_tokens)
        self.bos_id = self.tokenizer.token_to_id(self.named_tokens.get("bos_token"))
        self.chat_format = ParsingChatFormat(self.tokenizer, self.template)
        markers = (*_END_OF_TURN_TOKENS, self.named_tokens.get("eos_token"))
        self.stop_ids = {i for i in map(self.tokenizer.token_to_id, markers) if i in added}
        self._is_gemma = package.model_type.startswith("gemma")

    @classmethod
    def load(cls, package: Package, vocab_size: int) -> "TextCodec | None":
        """Load a model's tokenizer and chat template. Return None if it has no tokenizer."""
        is_there = has_file(package.folder, tokenizing.TOKENIZER_FILE)
        return cls(package, vocab_size) if is_there else None

    def encode_text(self, text: str, add_bos: bool = True) -> list[int]:
        """Encode raw text, without the chat template.

        A special token's string, such as `<|im_end|>`, is encoded as that token. If `add_bos` is
        true and the model expects a BOS token, the ids begin with exactly one BOS.
        """
        self._check_character_limit(len(text))
        if not add_bos:
            return self.tokenizer.encode(text)
        ids = self.tokenizer.encode(text)
        return self._with_one_bos(ids, self._needs_bos or self._template_adds_bos)

    def encode_messages(self, messages: list[Message], options: RenderOptions) -> list[int]:
        """Render normalised messages through the chat template, and encode the result.

        Each image or audio clip becomes one placeholder token.
        """
        self._check_character_limit(len(str([messages, options.tools, options.variables])))
        return self._with_one_bos(self._renderer.encode(messages, options), self._needs_bos)

    def check_token_limit(self, text: str) -> None:
        """Raise TooLongError if the text has far more tokens than the context holds.

        The check encodes the text piece by piece, and stops once the limit is passed. Encoding a
        huge text in one call would block other threads.
        """
        self._check_character_limit(len(text))
        if len(text) > self._max_tokens:
            starts = range(0, len(text), _PIECE_CHARACTERS)
            pieces = (text[at : at + _PIECE_CHARACTERS] for at in starts)
            counts = accumulate(len(self.tokenizer.encode(piece)) for piece in pieces)
            if any(count > self._max_tokens for count in counts):
                raise TooLongError(
                    f"The prompt has over {self._max_tokens:,} tokens, far more than the model's "
                    "context holds. Shorten it."
                )

    @cached_property
    def _renderer(self) -> PromptRenderer:
        if self.template is None:
            raise ArgumentError(
                "This model has no chat template, so it cannot take messages. Pass a string, or "
                "add chat_template.jinja to its folder."
            )
        return PromptRenderer(self.template, self.chat_format)

    @cached_property
    def _needs_bos(self) -> bool:
        declared = self._config.get("add_bos_token", bool)
        return bool(self._is_gemma or declared or self.bos_id in self.tokenizer.leading_ids())

    @cached_property
    def _template_adds_bos(self) -> bool:
        spelling = self.named_tokens.get("bos_token")
        return bool(self.template and spelling and self.template.starts_with_token(spelling))

    def _check_character_limit(self, num_characters: int) -> None:
        """Refuse a prompt that is far too long for the context, without the cost of encoding it."""
        if num_characters > self._max_characters:
            raise TooLongError(
                f"The prompt has {num_characters:,} characters, far more than the model's context "
                f"holds; the limit is {self._max_characters:,}."
            )

    def _with_one_bos(self, ids: list[int], needs_bos: bool) -> list[int]:
        if self.bos_id is None:
            return ids
        count = next((i for i, id_ in enumerate(ids) if id_ != self.bos_id), len(ids))
        return [self.bos_id, *ids[count:]] if needs_bos or count else ids


def _named_tokens(*sections: Section) -> dict[str, str]:
    """Collect the strings of `bos_token`, `eos_token` and the like from tokenizer config files.

    Older files store each token as an object, with the string under `content`.
    """
    tokens = {}
    for key, value in (item for section in sections for item in section.values.items()):
        spelling = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(spelling, str):
            tokens[key] = spelling
    return tokens
