"""A report's two choices: which evaluation is a run's score, and what that score is measured against."""

import re
from collections.abc import Sequence

import numpy as np

from batch_rl.errors import UserError, suggest
from batch_rl.report._runs import Point

# Each value of --normalize, and the score that it maps to 1.
REFERENCES = {
    "human": "the human score",
    "dqn": "the 2019 DQN's final score",
    "behaviour": "the best score of the agent that logged the data",
    "data": "the mean return of the data trained on",
}


def parse_normalize(text: str) -> str:
    name = text.strip().lower().replace("behavior", "behaviour")
    if name not in REFERENCES:
        raise UserError(
            f"--normalize cannot be '{text}'.{suggest(name, REFERENCES)} Use one of {', '.join(REFERENCES)}."
        )
    return name


class Evaluation:
    """One of "last", "best", "last:N" for the mean of the last N, or an iteration's number."""

    def __init__(self, text: str = "last"):
        self.text = text.strip().lower()
        if not re.fullmatch(r"last|best|last:[1-9][0-9]{0,8}|[0-9]{1,9}", self.text):
            raise UserError(
                f"Cannot read --evaluation={text}. Write last, best, last:5 for the mean of the last five, or an "
                "iteration's number."
            )

    @property
    def is_fixed(self) -> bool:
        """Whether it names an iteration, so that what a run did after that does not count."""
        return self.text.isdecimal()

    @property
    def count(self) -> int:
        """How many evaluations a run needs."""
        return int(self.text.partition(":")[2] or 1)

    @property
    def description(self) -> str:
        if self.is_fixed:
            return f"its evaluation in iteration {self.text}, counting from 0"
        if self.text == "best":
            return "its best evaluation, which overrates a noisy run"
        return f"the mean of its last {self.count} evaluations" if self.count > 1 else "its last evaluation"

    def pick(self, points: Sequence[Point]) -> Point | None:
        """Returns None if the run does not have the evaluations that were asked for."""
        if self.is_fixed:
            return next((point for point in points if point.iteration == int(self.text)), None)
        if self.text == "best":
            return max(points, key=lambda point: point.value, default=None)
        if len(points) < self.count:
            return None
        return points[-1]._replace(value=float(np.mean([point.value for point in points[-self.count :]])))
