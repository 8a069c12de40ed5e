"""Decides which settings define a run's experiment, and so must not change when the run is resumed."""

from collections.abc import Mapping, Sequence

from batch_rl.storage.manifest import Manifest

Facts = dict[str, str]  # What is known of a run or an experiment, by name.

# These may change when a run is resumed, since they change nothing that is logged or learned. The compute
# path, precision and determinism change rounding, and are reported with the other changes of platform. The
# environment is compared by the `EnvironmentSpec` that was built, and not by its gin bindings.
_FREE = (
    "Runner.num_iterations",
    "Runner.evaluation_steps",
    "Runner.max_steps_per_episode",
    "Runner.num_eval_envs",
    "Runner.eval_noop_max",
    "Runner.policy_period",
    "Runner.compute_path",
    "Runner.precision",
    "Runner.deterministic",
    "Runner.command_buffers",
    "Runner.device_replay_gb",
    "Runner.num_workers",
    "Runner.num_threads",
    "Runner.concurrent_evaluation",
    "Agent.epsilon_eval",
    "OfflineData.preload",
    "Environment.",
)
_LEARNED_FROM = "Environment.terminal_on_life_loss"  # It is compared here, since the spec lacks it.


def experiment_settings(manifest: Manifest) -> dict[str, str]:
    """Returns the gin bindings that decide what a run learns and logs."""
    settings = manifest.settings.items()
    return {key: value for key, value in settings if key == _LEARNED_FROM or not key.startswith(_FREE)}


def varying(facts: Sequence[Facts]) -> list[str]:
    """Returns the names of the facts that are not the same in all."""
    names = dict.fromkeys(name for one in facts for name in one)
    return [name for name in names if len({one.get(name) for one in facts}) > 1]


def fits(manifest: Manifest, settings: Mapping[str, str]) -> bool:
    """Whether the manifest's run could have saved a file that records these `settings`.

    Only settings that both have are compared. The behaviour policy's path is left out, since its file may have
    moved.
    """
    own = experiment_settings(manifest)
    shared = (own.keys() & settings.keys()) - {"Runner.behaviour_policy"}
    return all(own[key] == settings[key] for key in shared)


def same_run(one: Manifest, other: Manifest) -> bool:
    """Whether two manifests have the same settings and, where both know it, the same data to learn from."""
    kinds = [(m.environment.game, m.agent, m.seed, m.offline) for m in (one, other)]
    data = one.data_checksums, other.data_checksums
    return kinds[0] == kinds[1] and fits(one, other.settings) and (data[0] == data[1] or not all(data))


def continues(newer: Manifest, older: Manifest) -> bool:
    """Whether `newer` is a manifest of the same run as `older`, with at least its iterations."""
    data = [[shard.checksums for shard in m.until(older.iterations).shards] for m in (newer, older)]
    return same_run(newer, older) and data[0] == data[1] and newer.iterations >= older.iterations
