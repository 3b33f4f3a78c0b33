"""Implements vLLM's tokenizer routes, so that a client needs no tokenizer of its own."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from genloop.frontend import token_ids
from genloop.server.interface import Body, Served
from genloop.server.protocols.completions import ChatFields
from genloop.server.protocols.envelope import Envelope, report_ignored
from genloop.server.protocols.translating import prompt_ids, text_ids

MAX_DECODED_TOKENS = 1 << 20


class TextRequest(Envelope):
    INERT: ClassVar = {"model"}

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class MessagesRequest(ChatFields):
    INERT: ClassVar = {"model"}
    NEUTRAL: ClassVar = {"add_special_tokens": False}

    return_token_strs: bool = False


class DetokenizeRequest(Envelope):
    tokens: Annotated[list[Any], Field(max_length=MAX_DECODED_TOKENS)]


def tokenize(body: Body, served: Served) -> Body:
    """Handle `/tokenize`, which returns the token ids of a prompt.

    The body has either `prompt`, as for a text completion, or `messages`, as for a chat completion.
    """
    request = MessagesRequest.read(body) if "messages" in body else TextRequest.read(body)
    if isinstance(request, TextRequest):
        ids, overruled = text_ids(served, request.prompt, request.add_special_tokens), list[str]()
    else:
        messages, options, overruled = request.prompt()
        ids = prompt_ids(served, messages, options)
    reply: Body = {
        "count": len(ids),
        "max_model_len": served.handle.model.context_length,
        "tokens": ids,
    }
    reply["token_strs"] = (
        [*map(served.tokenizer.spelling, ids)] if request.return_token_strs else None
    )
    ignored = report_ignored(request, overruled)
    return reply | ({"ignored_fields": ignored} if ignored else {})


def detokenize(body: Body, served: Served) -> Body:
    ids = token_ids(DetokenizeRequest.read(body).tokens, served.handle.model.vocab_size)
    return {"prompt": served.tokenizer.decode(ids, skip_special=False)}


def tokenizer_info(served: Served) -> Body:
    """Return the special tokens and the chat template, for `/tokenizer_info`.

    lm-evaluation-harness uses `/tokenize` and `/detokenize` only if the server has this route.
    """
    codec = served.codec
    template = codec.template.default_source if codec.template else None
    return {"eos_token": None, **codec.named_tokens, "chat_template": template}
