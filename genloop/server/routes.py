"""The protocols that the server speaks. Errors on no protocol's route take the first's form."""

from genloop.server.interface import AnswerRoute, Api, QueryRoute
from genloop.server.protocols import completions, messages, responses, tokens
from genloop.server.protocols.completions_replies import ChatWriter, CompletionWriter
from genloop.server.protocols.errors import anthropic_error, openai_error
from genloop.server.protocols.messages_replies import MessageWriter
from genloop.server.protocols.responses_replies import ResponseWriter

OPENAI = Api(
    routes=[
        AnswerRoute("/v1/chat/completions", completions.read_chat, ChatWriter),
        AnswerRoute("/v1/completions", completions.read_completion, CompletionWriter),
        AnswerRoute("/v1/responses", responses.read, ResponseWriter),
        QueryRoute("/v1/responses/input_tokens", responses.count_tokens),
        QueryRoute("/tokenize", tokens.tokenize),
        QueryRoute("/detokenize", tokens.detokenize),
    ],
    error_body=openai_error,
)

ANTHROPIC = Api(
    routes=[
        AnswerRoute("/v1/messages", messages.read, MessageWriter),
        QueryRoute("/v1/messages/count_tokens", messages.count_tokens),
    ],
    error_body=anthropic_error,
    key_header="x-api-key",
)

APIS = [OPENAI, ANTHROPIC]
