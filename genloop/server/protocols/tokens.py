"""vLLM's routes for the tokenizer, which spare a client a copy of its own."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from genloop import Model
from genloop.runtime.prompts import token_ids
from genloop.server.interface import Served
from genloop.server.protocol import Body
from genloop.server.protocols.completions import Conversation
from genloop.server.protocols.envelope import Envelope, report_ignored
from genloop.server.protocols.translating import prompt_ids, text_ids

MAX_DECODED_TOKENS = 1 << 20


class TextRequest(Envelope):
    INERT: ClassVar = {"model"}

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class MessagesRequest(Conversation):
    INERT: ClassVar = {"model"}
    NEUTRAL: ClassVar = {"add_special_tokens": False}

    return_token_strs: bool = False


class DetokenizeRequest(Envelope):
    tokens: Annotated[list[Any], Field(max_length=MAX_DECODED_TOKENS)]


def tokenize(body: Body, served: Served) -> Body:
    """The tokens that a completion of `prompt`, or a chat completion of `messages`, starts from."""
    request = MessagesRequest.read(body) if "messages" in body else TextRequest.read(body)
    if isinstance(request, TextRequest):
        ids, overruled = text_ids(served, request.prompt, request.add_special_tokens), list[str]()
    else:
        messages, options, overruled = request.prompt()
        ids = prompt_ids(served, messages, options)
    reply: Body = {"count": len(ids), "max_model_len": served.model.context_length, "tokens": ids}
    reply["token_strs"] = (
        [*map(served.tokenizer.spelling, ids)] if request.return_token_strs else None
    )
    ignored = report_ignored(request, overruled)
    return reply | ({"ignored_fields": ignored} if ignored else {})


def detokenize(body: Body, served: Served) -> Body:
    ids = token_ids(DetokenizeRequest.read(body).tokens, served.model.vocab_size)
    return {"prompt": served.tokenizer.decode(ids, skip_special=False)}


def tokenizer_info(model: Model) -> Body:
    """lm-evaluation-harness uses the other two routes only if this one answers."""
    codec = model._runtime.require_codec("serving")
    template = codec.template.default_source if codec.template else None
    return {"eos_token": None, **codec.named_tokens, "chat_template": template}
