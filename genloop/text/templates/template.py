"""Loads a model's chat template and renders it in a Jinja sandbox."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from genloop.text.messages import Message
from genloop_models.errors import ArgumentError, GenloopError, ModelError
from genloop_models.files import has_file, read_text
from genloop_models.package.section import Section

_TOOL_USE_FILE = "additional_chat_templates/tool_use.jinja"
_PROBE = "genloop_probe"
_USER_MESSAGE = {"role": "user", "content": "?"}


class ChatTemplate:
    """A model's Jinja chat template. The model may have a second one for requests with tools."""

    def __init__(
        self, sources: dict[str, str], origin: object, named_tokens: dict[str, str]
    ) -> None:
        self.origin = origin
        self.named_tokens = named_tokens
        self.source = "\n".join(sources.values())
        self.default_source = sources["default"]
        self._sources = sources
        self._has_exceeded_limit = False  # A limit of the sandbox, in `try_render`.
        self._compiled: dict[str, Callable[[dict[str, Any]], str]] = {}

    @classmethod
    def load(
        cls, folder: Path, config: Section, named_tokens: dict[str, str]
    ) -> "ChatTemplate | None":
        """Load the chat template from a model's folder, or return None if there is none.

        As in transformers, a .jinja file overrides a template in a JSON config file. `config` is
        tokenizer_config.json. `named_tokens` holds template variables such as `bos_token`.
        """
        files = {"default": "chat_template.jinja", "tool_use": _TOOL_USE_FILE}
        own = {
            use: read_text(folder, name) for use, name in files.items() if has_file(folder, name)
        }
        if "default" in own:
            return cls(own, folder / files["default"], named_tokens)
        for name in ("tokenizer_config.json", "chat_template.json"):
            section = config if name.startswith("tokenizer") else Section.read(folder, name)
            match section.values.get("chat_template"):
                case None | "":
                    continue
                case str(source):
                    return cls({"default": source} | own, folder / name, named_tokens)
                case list(entries) if all(isinstance(entry, dict) for entry in entries):
                    sources = {str(e.get("name")): str(e.get("template")) for e in entries}
                    if "default" in sources:
                        return cls(sources | own, folder / name, named_tokens)
            raise section.error("chat_template", "a template, or a list with a default one")
        return None

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        add_generation_prompt: bool = True,
        /,
        **variables: Any,
    ) -> str:
        # Jinja is slow to import, and token ids never need it.
        from genloop.text.templates import sandbox

        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        variables = {"documents": None, **variables, "messages": messages, "tools": tools or None}
        try:
            if name not in self._compiled:
                self._compiled[name] = sandbox.compile_template(self._sources[name])
            variables["add_generation_prompt"] = add_generation_prompt
            return self._compiled[name](self.named_tokens | variables)
        except sandbox.RefusedByTemplateError as refusal:
            raise ArgumentError(
                f"The chat template refuses these messages: {refusal!s:.300}"
            ) from None
        except sandbox.TemplateLimitError as limit:
            raise ModelError(f"The chat template in {self.origin} was stopped: {limit}.") from limit
        except Exception as cause:
            raise ModelError(
                f"The chat template in {self.origin} failed: {type(cause).__name__}: "
                f"{cause!s:.300}. Correct it, or pass the prompt with raw=True."
            ) from cause

    @cached_property
    def supports_content_parts(self) -> bool:
        """Whether the template accepts a message's content as a list of parts.

        Some templates drop such a list, or print its Python repr.
        """
        text = self.try_render([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        return _PROBE in text and f"'{_PROBE}'" not in text

    def starts_with_token(self, token: str) -> bool:
        """Return whether a rendered chat starts with `token`, such as BOS, and never repeats it."""
        reply = {"role": "assistant", "content": "!"}
        text = self.try_render([_USER_MESSAGE, reply, _USER_MESSAGE])
        return text.startswith(token) and text.count(token) == 1

    def try_render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """Render made-up messages to test the template.

        Return "" if rendering fails. After any test exceeds the sandbox's time or size limit, every
        later call returns "" without rendering.
        """
        from genloop.text.templates.sandbox import TemplateLimitError

        if self._has_exceeded_limit:
            return ""
        try:
            return self.render(messages, tools, add_generation_prompt, **variables)
        except GenloopError as error:
            self._has_exceeded_limit = isinstance(error.__cause__, TemplateLimitError)
            return ""
