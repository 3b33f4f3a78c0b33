"""Translates a GGUF file's vocabulary, special tokens and chat template to transformers' files."""

from typing import Any

from gguf import TokenType

from genloop_models.checkpoint.gguf.header import GgufHeader
from genloop_models.errors import ModelError

Json = dict[str, Any]

_SPACE = "▁"
_MAX_TOKEN_LENGTH = 512  # In characters. This bounds the search for merges.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CAPITALS, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITALS}*{_SMALL}+|[^\r\n\p{{L}}\p{{N}}]?{_CAPITALS}+{_SMALL}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3, _QWEN2 = ("llama-bpe", "llama3", "llama-v3"), ("qwen2", "deepseek-r1-qwen")
# The regex by which each byte-level tokenizer splits text, by its `tokenizer.ggml.pre`. None means
# GPT-2's.
_PATTERNS: dict[str, str | None] = {
    "gpt-2": None,
    "smollm": None,
    **dict.fromkeys(_LLAMA3, _WORDS.replace("DIGITS", r"\p{N}{1,3}")),
    **dict.fromkeys(_QWEN2, _WORDS.replace("DIGITS", r"\p{N}")),
    "tekken": _CASED_WORDS,
}
# These pre-tokenizers look a whole word up before merging. They also add BOS by default.
_WHOLE_WORD_PRE_TOKENIZERS = (*_LLAMA3, "tekken")
# These are control tokens, whatever type a file gives them. llama.cpp's converter marks some of
# them as ordinary so that they are printed, and misses any that tokenizer_config.json omits.
_CONTROL_TOKENS = frozenset(
    """<|turn> <turn|> <|think|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|>
    <|tool_response> <tool_response|> <|"|> <|image> <|image|> <image|> <|audio> <|audio|> <audio|>
    <|video|> <start_of_turn> <end_of_turn> <|im_start|> <|im_end|> <|eot_id|>""".split()
)
_SPECIAL_TOKEN_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names only one EOS token, but these end generation too. So do the end-of-turn tokens that
# genloop stops at in every model.
_STOPS = "<eos>", "<turn|>", "<|tool_response>", "<end_of_turn>", "<|end_of_text|>", "<|endoftext|>"


class GgufVocabulary:
    """A GGUF file's vocabulary, with methods that build transformers' tokenizer files.

    The vocabulary is empty if the GGUF file lists no tokens.
    """

    def __init__(self, header: GgufHeader, vocab_size: int | None = None) -> None:
        """Read the file's vocabulary, dropping any tokens beyond the first `vocab_size`.

        The limit is needed for ollama's Gemma 3 files, which list one more token than the embedding
        table has rows.
        """
        self._header, self._metadata = header, header.metadata_under("tokenizer.ggml")
        keys = self._metadata
        self._kind = keys.choice("model", ("gemma4", "llama", "gpt2", "none", "no_vocab"), "none")
        self._pre_tokenizer = keys.value("pre", str, "default")
        self._tokens = list(keys.list_of("tokens", str, []))
        normal = [TokenType.NORMAL.value] * len(self._tokens)
        self._types = list(keys.list_of("token_type", int, normal))
        if len(self._types) != len(self._tokens):
            raise keys.error("token_type", "a type for each token")
        self._tokens = self._tokens[:vocab_size]
        while self._tokens and self._types[len(self._tokens) - 1] == TokenType.UNUSED:
            self._tokens.pop()  # These only pad the vocabulary to the table's size.
        self.ids: dict[str, int] = {}
        for id_, token in enumerate(self._tokens):
            self.ids[f"{token}<{id_}>" if token in self.ids or not token else token] = id_
            if token in _CONTROL_TOKENS:
                self._types[id_] = TokenType.CONTROL

    def special_ids(self) -> Json:
        """Return the BOS, padding and EOS token ids, under their keys in config.json."""
        keys = self._metadata
        declared = (keys.token_ids(f"{name}_token_id") for name in ("eos", "eot", "eom"))
        stops = [*(id_ for ids in declared for id_ in ids), *keys.token_ids("eos_token_ids")]
        stops += [self.ids[token] for token in _STOPS if self._is_added_token(self.ids.get(token))]
        found = {f"{name}_token_id": self._special_token_id(name) for name in ("bos", "pad")}
        return found | {"eos_token_id": list(dict.fromkeys(stops))}

    def tokenizer_config(self) -> Json:
        """Return the content of tokenizer_config.json."""
        ids = {name: self._special_token_id(name) for name in _SPECIAL_TOKEN_KEYS}
        settings: Json = {f"{n}_token": self._tokens[i] for n, i in ids.items() if i is not None}
        begins = self._kind != "gpt2" or self._pre_tokenizer in _WHOLE_WORD_PRE_TOKENIZERS
        settings["add_bos_token"] = self._metadata.flag("add_bos_token", begins)
        keys = {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }
        templates = {use: self._header.metadata.get(key, str) for use, key in keys.items()}
        if templates["default"]:
            listed = [{"name": use, "template": text} for use, text in templates.items() if text]
            settings["chat_template"] = listed if listed[1:] else templates["default"]
        return settings

    def tokenizer_json(self) -> Json:
        """Build the content of a Hugging Face tokenizer.json from the GGUF vocabulary."""
        is_gemma4 = "gemma4" in (self._kind, self._pre_tokenizer)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": id_, "content": token, "special": self._types[id_] != TokenType.USER_DEFINED}
            | flags
            for token, id_ in self.ids.items()
            if self._is_added_token(id_)
        ]
        is_byte_level = self._kind == "gpt2" and not is_gemma4
        steps = self._byte_level_steps() if is_byte_level else self._sentencepiece_steps(is_gemma4)
        unknown = None if is_byte_level else self._special_token_id("unk")
        model = {
            "type": "BPE",
            "unk_token": None if unknown is None else self._tokens[unknown],
            "fuse_unk": not is_byte_level,
            "byte_fallback": not is_byte_level and "<0x00>" in self.ids,
            "ignore_merges": self._pre_tokenizer in _WHOLE_WORD_PRE_TOKENIZERS,
            "vocab": self.ids,
            "merges": self._merges(),
        }
        return {"version": "1.0", "added_tokens": added, **steps, "model": model}

    def _is_added_token(self, id_: int | None) -> bool:
        kinds = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED
        return id_ is not None and self._types[id_] in kinds

    def _special_token_id(self, name: str) -> int | None:
        """Return the id of the named special token, or None if the model has no such token.

        GGUF files mark an absent token with an id that is out of range.
        """
        ids = self._metadata.token_ids(f"{_SPECIAL_TOKEN_KEYS[name]}_token_id")
        return next((id_ for id_ in ids if id_ < len(self._tokens)), None)

    def _byte_level_steps(self) -> Json:
        if self._pre_tokenizer not in _PATTERNS:
            raise ModelError(
                f"{self._header.path} has the pre-tokenizer {self._pre_tokenizer!r:.60}, which "
                f"genloop does not know. It knows {', '.join(_PATTERNS)}. Load the model's "
                "safetensors checkpoint, which has its tokenizer.json."
            )
        pattern, steps = _PATTERNS[self._pre_tokenizer], list[Json]()
        if self._pre_tokenizer == "smollm":
            steps.append({"type": "Digits", "individual_digits": True})
        if pattern:
            cut = {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            steps.append({"type": "Split", **cut})
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        level["use_regex"] = pattern is None
        return {
            "normalizer": {"type": "NFC"} if self._pre_tokenizer in _QWEN2 else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, level]},
            "decoder": level,
        }

    def _sentencepiece_steps(self, is_gemma4: bool) -> Json:
        def replacing(old: str, new: str) -> Json:
            return {"type": "Replace", "pattern": {"String": old}, "content": new}

        normalizers = [replacing(" ", _SPACE)]
        decoders = [replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        is_gemma = is_gemma4 or "gemma" in self._header.metadata.value("general.architecture", str)
        if self._metadata.flag("add_space_prefix", not is_gemma):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _merges(self) -> list[tuple[str, str]]:
        ids = self.ids
        if listed := self._metadata.list_of("merges", str, []):
            cuts = ((merge, merge.find(" ", 1)) for merge in listed)
            pairs = ((merge[:at], merge[at + 1 :]) for merge, at in cuts if at > 0)
            return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]
        # SentencePiece lists no merges. It joins whichever two neighbours make the likeliest token.
        scores = self._metadata.list_of("scores", float, [])
        if len(scores) < len(self._tokens):
            raise self._metadata.error("scores", "a score for each token, or else merges")
        made = [token for token, id_ in ids.items() if self._types[id_] == TokenType.NORMAL]
        return [
            (token[:at], token[at:])
            for token in sorted(made, key=lambda token: -scores[ids[token]])
            for at in range(1, min(len(token), _MAX_TOKEN_LENGTH))
            if token[:at] in ids and token[at:] in ids
        ]
