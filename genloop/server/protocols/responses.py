"""Parses requests to OpenAI's Responses API.

This server stores no responses, so each request must carry the whole conversation.
"""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from genloop.server.interface import Body, Call, Served
from genloop.server.protocols.envelope import (
    NEEDS_STATE,
    Count,
    Envelope,
    Foreign,
    Items,
    Sender,
    report_ignored,
)
from genloop.server.protocols.formats import ANY_OBJECT
from genloop.server.protocols.logprobs import Alternatives
from genloop.server.protocols.openai_tools import Tool, Toolbox, full_name, full_names
from genloop.server.protocols.responses_items import Item, ToolsItem
from genloop.server.protocols.translating import (
    History,
    prompt_ids,
    require_distinct,
    text_part,
    unenforced,
)
from genloop.text.messages import Message
from genloop.text.tool_calls.tools import MAX_TOOLS
from genloop_models.errors import ArgumentError


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class Format(Envelope):
    INERT: ClassVar = {"description"}

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextSettings(Envelope):
    NEUTRAL: ClassVar = {"verbosity": "medium"}

    format: Format = Format()


class ReasoningSettings(Envelope):
    NEUTRAL: ClassVar = {"context": "auto", "mode": "standard"}

    effort: str | None = None
    summary: str | None = None


class ResponseRequest(Sender):
    REFUSED: ClassVar = dict.fromkeys(
        ("previous_response_id", "conversation", "background", "prompt"), NEEDS_STATE
    )
    # max_tool_calls is a limit on OpenAI's hosted tools alone.
    INERT: ClassVar = """model service_tier stream_options max_tool_calls
        prompt_cache_key prompt_cache_options prompt_cache_retention client_metadata""".split()
    NEUTRAL: ClassVar = {"store": False, "truncation": "disabled"}

    input: Annotated[Items[Item], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    max_output_tokens: Count | None = None
    temperature: Any = None
    top_p: Any = None
    top_logprobs: Alternatives = 0
    include: Items[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict, max_length=64)
    stream: bool = False

    @cached_property
    def toolbox(self) -> Toolbox:
        require_distinct(full_names(self.tools))
        later = [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools]
        return Toolbox([*self.tools, *later])

    @cached_property
    def choice(self) -> str | Body | None:
        """The request's `tool_choice`, converted to genloop's option of the same name.

        The value is None if the request requires a tool that only OpenAI's servers can run.
        """
        has_only_foreign = self.tools and not self.toolbox.functions
        match self.tool_choice:
            case "required" if has_only_foreign:
                return None
            case "auto" | "none" | "required":
                return str(self.tool_choice)
            case {"type": "allowed_tools", "mode": mode, "tools": list(tools)} if (
                len(tools) <= MAX_TOOLS
            ):
                if names := [name for tool in tools for name in self._names_in(tool)]:
                    return {"type": "allowed_tools", "mode": mode, "tools": names}
                return None if mode == "required" else "none"
            case {"type": "function" | "custom", "name": str()}:
                return {"name": self._names_in(self.tool_choice)[0]}
            case {"type": str(kind)} if kind not in ("function", "custom", "allowed_tools"):
                return None
        raise ArgumentError(
            "tool_choice must be auto, none, required, a tool or allowed_tools, not "
            f"{self.tool_choice!r:.60}."
        )

    def messages(self, history: History) -> list[Message]:
        if self.instructions:
            history.add("system", [text_part(self.instructions)])
        for item in self.input:
            if not isinstance(item, ToolsItem | Foreign):
                item.add_to(history)
        if not (messages := history.finish()):
            raise ArgumentError("input must be text, or a list of at least one message.")
        return messages

    def options(self) -> Body:
        options = self.given("temperature", "top_p", "parallel_tool_calls")
        options |= {"tools": self.toolbox.functions, "tool_choice": self.choice}
        if self.max_output_tokens is not None:
            options["max_new_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = self.top_logprobs
        effort = self.reasoning.effort
        if effort or self.reasoning.summary:
            options["thinking"] = effort != "none"
        if effort and effort != "none":
            options["chat_template_kwargs"] = {"reasoning_effort": effort}
        wanted = self.text.format
        if wanted.type != "text":
            has_schema = wanted.type == "json_schema" and wanted.schema_ is not None
            options["json_schema"] = wanted.schema_ if has_schema else ANY_OBJECT
        return options

    def _names_in(self, chosen: object) -> list[str]:
        """Return the names of the tools that one entry of `tool_choice` selects.

        An entry may select a whole namespace. Each name is as the model sees it, with any namespace
        prefix.
        """
        match chosen:
            case {"type": "namespace", "name": str(name)}:
                return self.toolbox.names_in(name)
            case {"type": str(kind)} if kind not in ("function", "custom"):
                return []
            case {"name": str(name), "namespace": str(namespace)}:
                return [full_name(namespace, name)]
            case {"name": str(name)} | {"function": {"name": str(name)}}:
                return [self.toolbox.known_as(name)]
        raise ArgumentError(f"Each tool in tool_choice needs a name, unlike {chosen!r:.60}.")


def read(body: Body, served: Served) -> Call:
    request, history = ResponseRequest.read(body), History(served)
    messages, options = request.messages(history), request.options()
    overruled = [*unenforced(options, served), *history.ignored]
    if request.choice is None:
        overruled.append("tool_choice")
    ignored = report_ignored(request, overruled)
    return Call([messages], options, request.stream, request, ignored, request.sender)


def count_tokens(body: Body, served: Served) -> Body:
    request = ResponseRequest.read(body)
    ids = prompt_ids(served, request.messages(History(served)), request.options())
    return {"object": "response.input_tokens", "input_tokens": len(ids)}
