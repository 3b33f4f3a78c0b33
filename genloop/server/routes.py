"""The protocols that the server speaks. Errors on no protocol's route take the first's form."""

from genloop.server import protocol
from genloop.server.interface import AnswerRoute, Api
from genloop.server.protocol import ApiError
from genloop.server.replies import Replies

OPENAI = Api(
    routes=[
        AnswerRoute("/v1/chat/completions", protocol.chat_call, Replies),
        AnswerRoute("/v1/completions", protocol.completion_call, Replies),
    ],
    error_body=ApiError.body,
)

APIS = [OPENAI]
