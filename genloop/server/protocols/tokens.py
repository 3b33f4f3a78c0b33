"""Implements vLLM's tokenizer routes, so that a client needs no tokenizer of its own."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from genloop.frontend import checked_token_ids
from genloop.server.interface import Body, ServedModel
from genloop.server.protocols.completions import ChatFields
from genloop.server.protocols.envelope import RequestFields, report_ignored
from genloop.server.protocols.translating import tokenize_prompt, tokenize_text

MAX_DECODED_TOKENS = 1 << 20


class TokenizeTextRequest(RequestFields):
    INERT: ClassVar = {"model"}

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(ChatFields):
    INERT: ClassVar = {"model"}
    NEUTRAL: ClassVar = {"add_special_tokens": False}

    return_token_strs: bool = False


class DetokenizeRequest(RequestFields):
    tokens: Annotated[list[Any], Field(max_length=MAX_DECODED_TOKENS)]


def tokenize(body: Body, served: ServedModel) -> Body:
    """Handle `/tokenize`, which returns the token ids of a prompt.

    The body has either `prompt`, as for a text completion, or `messages`, as for a chat completion.
    """
    request = (TokenizeChatRequest if "messages" in body else TokenizeTextRequest).from_body(body)
    if isinstance(request, TokenizeTextRequest):
        ids = tokenize_text(served, request.prompt, request.add_special_tokens)
        unapplied = list[str]()
    else:
        messages, options, unapplied = request.convert_prompt()
        ids = tokenize_prompt(served, messages, options)
    context_length = served.handle.model.context_length
    reply: Body = {"count": len(ids), "max_model_len": context_length, "tokens": ids}
    reply["token_strs"] = (
        [*map(served.tokenizer.id_to_token, ids)] if request.return_token_strs else None
    )
    ignored = report_ignored(request, unapplied)
    return reply | ({"ignored_fields": ignored} if ignored else {})


def detokenize(body: Body, served: ServedModel) -> Body:
    request = DetokenizeRequest.from_body(body)
    ids = checked_token_ids(request.tokens, served.handle.model.vocab_size)
    return {"prompt": served.tokenizer.decode(ids, skip_special=False)}


def tokenizer_info(served: ServedModel) -> Body:
    """Return the special tokens and the chat template, for `/tokenizer_info`.

    lm-evaluation-harness checks for this route before it will use `/tokenize` and `/detokenize`.
    """
    codec = served.codec
    template = codec.template.default_source if codec.template else None
    return {"eos_token": None, **codec.named_tokens, "chat_template": template}
