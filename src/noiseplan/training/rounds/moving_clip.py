"""A clip that follows a private quantile of the updates' norms.

In the first rounds the clients vote for the size of their updates, so that no start is guessed. Then each
says whether its update is longer than the clip, and the clip moves by a factor, as in Andrew et al.,
"Differentially Private Learning with Adaptive Clipping". What a client says has a norm of at most 1.
"""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noiseplan.geometry.input_scale import CLARITY, LARGEST, MOST_SHARE, VOTES, elected, votes_for
from noiseplan.privacy.plan import Plan

MOST_VOTING = 0.2
"""Of the rounds."""
MARGIN = 1.5
"""On the noise, for ending the vote before that limit: the vote on the inputs must be clear too."""
UNELECTED = 0.1
"""The start when the votes drown in noise. It is Andrew et al.'s."""
COUNT_NOISE, MOST_COUNT_SHARE = 0.3, 0.03
"""The count gets the share at which the mean answer has noise of this deviation, up to a limit."""
PACE = 0.2
"""The most that the clip's logarithm moves in a round without noise."""
SMALLEST = 2.0**-LARGEST


class MovingClip:
    """`ballots` is 2 if the clients also vote for the size of their inputs."""

    def __init__(self, plan: Plan, quantile: float, ballots: int) -> None:
        self._quantile, self._ballots = quantile, ballots
        self._deviations = plan.noise_multipliers / plan.sampling.batch_size
        # As many rounds vote as it takes for a whole cohort's votes to stand clear of the noise.
        clarity = np.cumsum((CLARITY * self._deviations) ** -2) / ballots
        needed = int(np.searchsorted(clarity, 1 / MOST_SHARE)) + 1
        self._most_voting = math.ceil(MOST_VOTING * plan.steps)
        self.voting_rounds = min(needed, self._most_voting)
        """It doubles while the votes are unclear, as when many clients are away."""
        self._voting_share = min(MOST_SHARE, 1 / float(clarity[self.voting_rounds - 1]))
        self.value = SMALLEST
        """Until the votes are in, it cuts every update."""
        self.votes = torch.zeros(ballots, VOTES, dtype=torch.float64)
        """The sum of the releases so far, each over its noise's variance."""

    def share(self, step: int) -> float:
        """Of the round's squared clip."""
        if step < self.voting_rounds:
            return self._voting_share
        return min(MOST_COUNT_SHARE, float(self._deviations[step] / COUNT_NOISE) ** 2)

    def entries(self, step: int) -> int:
        return self.votes.numel() if step < self.voting_rounds else 1

    def answers(self, step: int, norms: Tensor, input_sizes: Tensor) -> Tensor:
        """Their sum. A client that is away answers 0, which leaves the quantile of the others as it is."""
        if step < self.voting_rounds:
            ballots = [votes_for(sizes.log2()).sum(0) for sizes in (norms, input_sizes)[: self._ballots]]
            return torch.cat(ballots) / math.sqrt(self._ballots)
        excess = self._quantile - (norms <= self.value).to(norms)
        return excess.where(norms.isfinite(), 0).sum(0, keepdim=True) / max(
            self._quantile, 1 - self._quantile
        )

    def learn(self, step: int, answers: Tensor) -> None:
        """From the release of the answers' sum, over the cohort's planned size."""
        deviation = float(self._deviations[step])
        if step < self.voting_rounds:
            self.votes += answers.view_as(self.votes) / deviation**2
            if step + 1 == self.voting_rounds:
                self._count_votes()
            return
        scale = math.sqrt(self.share(step))
        # A noisier count is trusted less, so that the clip wanders no further.
        pace = PACE / max(1, deviation / scale / COUNT_NOISE) ** 2
        self.value = min(max(self.value * math.exp(pace * float(answers) / scale), SMALLEST), 1 / SMALLEST)

    @property
    def vote_noise(self) -> float:
        """The standard deviation of each of `votes`, once all are in."""
        return float(np.linalg.norm(1 / self._deviations[: self.voting_rounds]))

    def state(self) -> dict[str, Any]:
        return {"clip": self.value, "votes": self.votes.clone(), "voting_rounds": self.voting_rounds}

    def restore(self, state: dict[str, Any]) -> None:
        clip, votes, rounds = float(state["clip"]), state["votes"].double(), int(state["voting_rounds"])
        if not (0 < clip < math.inf and 0 < rounds <= self._most_voting and votes.shape == self.votes.shape):
            raise ValueError("out of range")
        self.value, self.votes, self.voting_rounds = clip, votes, rounds

    def _count_votes(self) -> None:
        may_go_on = self.voting_rounds < self._most_voting
        if size := elected(self.votes[0], self.vote_noise * (MARGIN if may_go_on else 1)):
            self.value = size
        elif may_go_on:
            self.voting_rounds = min(2 * self.voting_rounds, self._most_voting)
        else:
            self.value = UNELECTED
            warnings.warn(
                f"The noise hides the size of the clients' updates, so the clip starts from {UNELECTED:g} "
                "and moves slowly. Check that clients reply, use larger cohorts, or give Federated a clip.",
                stacklevel=2,
            )
