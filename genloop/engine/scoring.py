"""The log-probabilities of a request's prompt, taken chunk by chunk during its prefill."""

from genloop.engine.step import StepResult
from genloop.results import TokenLogprob
from genloop.sampling.draw import token_logprob


class PromptScorer:
    """Keeps a few numbers for each token, so only one step's logits are ever held."""

    def __init__(self, prompt: list[int], alternatives: int) -> None:
        self.logprobs: list[TokenLogprob] = []  # Of each token after the first.
        self._prompt = prompt
        self._alternatives = alternatives

    @property
    def is_done(self) -> bool:
        return len(self.logprobs) == len(self._prompt) - 1

    def record(self, result: StepResult) -> None:
        """A step may recompute tokens that are already scored. Those are passed over."""
        predictions = result.predictions or ()
        first_predicted = result.work.end - len(predictions) + 1
        for position, prediction in enumerate(predictions, first_predicted):
            if position == len(self.logprobs) + 1 and not self.is_done:
                token = self._prompt[position]
                self.logprobs.append(token_logprob(prediction.logits(), token, self._alternatives))
