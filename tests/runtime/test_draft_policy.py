"""The policy against a simulated machine: it never loses, and it finds the gain that there is."""

import numpy as np
import pytest

from genloop.decoder.inputs import is_pending_draft
from genloop.engine import timing
from genloop.engine.limits import StepLimits
from genloop.engine.sequence import Sequence
from genloop.speculation.policy import DraftPolicy, Speculator
from genloop.speculation.proposers import Proposer

# The time of a step of n tokens and of proposing one, in plain steps.
MACHINES = {
    "gpu": (lambda n: 1 + 0.07 * (n - 1), 0.1),
    "cpu": (lambda n: 1 + 0.5 * (n - 1), 0.15),
    "hip": (lambda n: 1 if n == 1 else 3 + 0.02 * n, 0.1),  # It leaves the fused kernels.
    "a draft model as slow as the model": (lambda n: 1 + 0.07 * (n - 1), 1.0),
}


class Simulation(Proposer):
    """The model always chooses token 0. The proposer is right with the chance `accuracy(at)`."""

    drafts_in_step = False

    def __init__(self, machine, accuracy, monkeypatch, limits=None):
        self.step_time, self.proposing_time = MACHINES[machine]
        self.accuracy, self.now, self.proposals = accuracy, 0.0, 0
        self.random = np.random.default_rng(0)
        self.limits = limits or StepLimits(100_000, 64, 64, 256, 64)
        monkeypatch.setattr(timing, "clock", lambda: self.now)

    def propose(self, sequence, num_drafts):
        self.now += num_drafts * self.proposing_time
        self.proposals += 1
        return (
            (self.random.random(num_drafts) >= self.accuracy(len(sequence.tokens)))
            .astype(int)
            .tolist()
        )

    def speed(self, tokens, in_step=False):
        """Generate so many tokens, and return the speed relative to plain decoding."""
        times, sequence = timing.StepTimes(), Sequence(cache=None)
        self.drafts_in_step = in_step
        speculator = Speculator(self, DraftPolicy(self.limits, times))
        speculator.restart(sequence)
        while len(sequence.tokens) < tokens:
            sequence.last_hidden = np.zeros(1)
            draft = speculator.draft(sequence, tokens - len(sequence.tokens) - 1)
            started = self.now
            if is_pending_draft(draft):
                draft = sequence.last_draft = self.propose(sequence, len(draft))
            self.now += self.step_time(1 + len(draft))
            times.record(1 + len(draft), (self.now - started) * self.random.uniform(1, 1.05))
            for _ in range([*draft, 1].index(1) + 1):
                sequence.append(0)
        return tokens / self.now

    def best_fixed_speed(self, chance):
        def speed(length):
            tokens = sum(chance**accepted for accepted in range(length + 1))
            return tokens / (self.step_time(1 + length) + length * self.proposing_time)

        return max(map(speed, range(16)))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("chance", [0, 0.2, 0.4, 0.6, 0.8, 0.95])
def test_it_never_loses_and_nears_the_best_fixed_length(machine, chance, monkeypatch):
    simulation = Simulation(machine, lambda at: chance, monkeypatch)
    speed = simulation.speed(2000)
    assert speed >= 0.95
    assert speed >= 0.85 * simulation.best_fixed_speed(chance)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_proposer_that_is_always_wrong_costs_little_even_in_a_short_answer(machine, monkeypatch):
    assert Simulation(machine, lambda at: 0, monkeypatch).speed(256) >= 0.95


@pytest.mark.parametrize(("chance", "tokens"), [(0, 256), (0, 2000), (0.4, 2000), (0.8, 2000)])
def test_drafts_that_are_made_within_their_step_gain_as_much(chance, tokens, monkeypatch):
    simulation = Simulation("gpu", lambda at: chance, monkeypatch)
    speed = simulation.speed(tokens, in_step=True)
    assert speed >= max(0.95, 0.85 * simulation.best_fixed_speed(chance))


def test_drafting_resumes_when_the_proposer_becomes_right(monkeypatch):
    assert Simulation("gpu", lambda at: at > 500, monkeypatch).speed(2000) > 2


def test_nothing_is_proposed_for_a_graph_that_cannot_verify_it(monkeypatch):
    limits = StepLimits(100_000, 64, 64, 256, 64, can_undo_steps=False)
    simulation = Simulation("gpu", lambda at: 1, monkeypatch, limits)
    assert (simulation.speed(100), simulation.proposals) == (1, 0)
