"""What a config's files and flags say, checked one by one but with no default filled in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batch_rl.config._statements import ARGUMENTS, FLAG, Binding
from batch_rl.usercode.trust import ImportGuard


@dataclass(frozen=True, kw_only=True)
class Given:
    name: str  # The agent's.
    offline: bool
    preset: Mapping[str, Any]  # The defaults that the agent's name brings.
    values: Mapping[str, Any]  # The bindings of batch_rl's own parameters, by names such as "Agent.gamma".
    users: Sequence[Binding]  # Those of the user's configurables.
    places: Mapping[str, str]  # Where each name of either kind was last bound, such as a file and line.
    deliberate: frozenset[str]  # The names that the user bound, and not a file that batch_rl ships or wrote.
    imports: tuple[str, ...]
    guard: ImportGuard | None  # The run folders that the config came from, if any.
    notes: tuple[str, ...]

    def is_typed(self, name: str) -> bool:
        """Whether a flag or an argument binds this name, so that it belongs to this one command."""
        return self.places.get(name) in (FLAG, ARGUMENTS)
