"""Parses requests to OpenAI's Responses API.

This server stores no responses, so each request must carry the whole conversation.
"""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from genloop.server.interface import Body, ParsedRequest, ServedModel
from genloop.server.protocols.envelope import (
    NEEDS_STATE,
    ClientFields,
    Count,
    FailFastList,
    RequestFields,
    VendorOnly,
    report_ignored,
)
from genloop.server.protocols.formats import ANY_OBJECT
from genloop.server.protocols.logprobs import TopLogprobsCount
from genloop.server.protocols.openai_tools import OpenAiTool, Toolbox, full_name, full_names
from genloop.server.protocols.responses_items import AdditionalToolsItem, InputItem
from genloop.server.protocols.translating import (
    HistoryBuilder,
    require_unique_tool_names,
    text_part,
    tokenize_prompt,
    unenforced_strict_fields,
)
from genloop.text.messages import Message
from genloop.text.tool_calls.tools import MAX_TOOLS
from genloop_models.errors import ArgumentError


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextFormat(RequestFields):
    INERT: ClassVar = {"description"}

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextSettings(RequestFields):
    NEUTRAL: ClassVar = {"verbosity": "medium"}

    format: TextFormat = TextFormat()


class ReasoningSettings(RequestFields):
    NEUTRAL: ClassVar = {"context": "auto", "mode": "standard"}

    effort: str | None = None
    summary: str | None = None


class ResponseRequest(ClientFields):
    REFUSED: ClassVar = dict.fromkeys(
        ("previous_response_id", "conversation", "background", "prompt"), NEEDS_STATE
    )
    # max_tool_calls is a limit on OpenAI's hosted tools alone.
    INERT: ClassVar = """model service_tier stream_options max_tool_calls
        prompt_cache_key prompt_cache_options prompt_cache_retention client_metadata""".split()
    NEUTRAL: ClassVar = {"store": False, "truncation": "disabled"}

    input: Annotated[FailFastList[InputItem], BeforeValidator(_as_items)] = Field(
        default_factory=list
    )
    instructions: str | None = None
    tools: FailFastList[OpenAiTool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    max_output_tokens: Count | None = None
    temperature: Any = None
    top_p: Any = None
    top_logprobs: TopLogprobsCount = 0
    include: FailFastList[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict, max_length=64)
    stream: bool = False

    @cached_property
    def toolbox(self) -> Toolbox:
        require_unique_tool_names(full_names(self.tools))
        items = [item for item in self.input if isinstance(item, AdditionalToolsItem)]
        return Toolbox([*self.tools, *(tool for item in items for tool in item.tools)])

    @cached_property
    def tool_choice_option(self) -> str | Body | None:
        """The request's `tool_choice`, converted to genloop's option of the same name.

        The value is None if the request demands a tool that only OpenAI can run, such as web
        search. Such a request is not refused: its `tool_choice` is reported as ignored.
        """
        has_only_vendor_tools = self.tools and not self.toolbox.functions
        match self.tool_choice:
            case "required" if has_only_vendor_tools:
                return None
            case "auto" | "none" | "required":
                return str(self.tool_choice)
            case {"type": "allowed_tools", "mode": mode, "tools": list(tools)} if (
                len(tools) <= MAX_TOOLS
            ):
                if names := [name for tool in tools for name in self._selected_tool_names(tool)]:
                    return {"type": "allowed_tools", "mode": mode, "tools": names}
                return None if mode == "required" else "none"
            case {"type": "function" | "custom", "name": str()}:
                return {"name": self._selected_tool_names(self.tool_choice)[0]}
            case {"type": str(kind)} if kind not in ("function", "custom", "allowed_tools"):
                return None
        raise ArgumentError(
            "tool_choice must be auto, none, required, a tool or allowed_tools, not "
            f"{self.tool_choice!r:.60}."
        )

    def messages(self, history: HistoryBuilder) -> list[Message]:
        if self.instructions:
            history.add("system", [text_part(self.instructions)])
        for item in self.input:
            if not isinstance(item, AdditionalToolsItem | VendorOnly):
                item.add_to(history)
        if not (messages := history.finish()):
            raise ArgumentError("input must be text, or a list of at least one message.")
        return messages

    def options(self) -> Body:
        options = self.explicit_fields("temperature", "top_p", "parallel_tool_calls")
        options |= {"tools": self.toolbox.functions, "tool_choice": self.tool_choice_option}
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

    def _selected_tool_names(self, entry: object) -> list[str]:
        """Return the names of the tools that `entry` selects.

        `entry` is a request's `tool_choice`, or one item of an `allowed_tools` list. Naming a
        namespace selects every tool inside: for example, `crm` may give `crm__find` and `crm__add`.
        """
        match entry:
            case {"type": "namespace", "name": str(name)}:
                return self.toolbox.names_in(name)
            case {"type": str(kind)} if kind not in ("function", "custom"):
                return []
            case {"name": str(name), "namespace": str(namespace)}:
                return [full_name(namespace, name)]
            case {"name": str(name)} | {"function": {"name": str(name)}}:
                return [self.toolbox.resolve_name(name)]
        raise ArgumentError(f"Each tool in tool_choice needs a name, unlike {entry!r:.60}.")


def parse_request(body: Body, served: ServedModel) -> ParsedRequest:
    request, history = ResponseRequest.from_body(body), HistoryBuilder(served)
    messages, options = request.messages(history), request.options()
    unapplied = [*unenforced_strict_fields(options, served), *history.ignored_fields]
    if request.tool_choice_option is None:
        unapplied.append("tool_choice")
    ignored = report_ignored(request, unapplied)
    return ParsedRequest(
        [messages], options, request.stream, request, ignored, request.client_identity
    )


def count_tokens(body: Body, served: ServedModel) -> Body:
    request = ResponseRequest.from_body(body)
    ids = tokenize_prompt(served, request.messages(HistoryBuilder(served)), request.options())
    return {"object": "response.input_tokens", "input_tokens": len(ids)}
