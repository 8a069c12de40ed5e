import pytest
from helpers import toy_episode, write_toy

from batch_rl import UserError, open_dataset
from batch_rl.config.load import load_config
from batch_rl.replay.selection import select_data
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, write_manifest


def test_a_runs_seed_picks_the_subset_that_the_reader_gives_for_that_seed(tmp_path):
    data = open_dataset(write_toy(tmp_path, [toy_episode(n, 1, [n]) for n in range(20)]))
    picked = []
    for seed in (1, 2):
        config = load_config([], [f"Runner.seed={seed}", "OfflineData.subset='25%'"], offline=True)
        picked.append(select_data(config, [tmp_path], None).data.returns.tolist())
        assert picked[-1] == data.subset("25%", seed).returns.tolist()
    assert picked[0] != picked[1]


def begin(folder, selected):
    """Writes the manifest of an offline run that has finished an iteration on this data."""
    data = {"offline": True, "fixed_data": selected.record, "parents": tuple(selected.parents)}
    write_manifest(folder, Manifest(environment=selected.data.environment, agent="dqn", iterations=1, **data))


def test_a_new_run_takes_a_copy_once_and_a_begun_run_keeps_to_its_record(tmp_path):
    episodes = [toy_episode(n, 5) for n in range(3)]
    run = write_toy(tmp_path / "data/1", episodes, shard_steps=1)
    backup = write_toy(tmp_path / "data/1_old", episodes[:2], shard_steps=1)
    config, folder = load_config([], [], offline=True), RunFolder(tmp_path / "offline")
    selected = select_data(config, [run, backup], folder)
    assert selected.data.num_steps == 15 and f"{backup} is a copy of {run}" in selected.lines[-1]
    doubled = [*selected.parents, *select_data(config, [backup], None).parents]
    begin(folder, selected._replace(parents=doubled))
    for named in ([run, backup], [tmp_path / "data"]):
        resumed = select_data(config, named, folder)
        assert [e.observations[0, 0] for e in resumed.data.episodes] == [1, 2, 3, 1, 2]
        assert [run.checksum for run in resumed.parents] == [run.checksum for run in doubled]


@pytest.mark.parametrize("subset", ["paper:1%", "medium"])
def test_a_run_that_began_with_a_misnamed_subset_keeps_it(tmp_path, subset):
    data, folder = write_toy(tmp_path / "data", [toy_episode(0, 5)]), RunFolder(tmp_path / "offline")
    config = load_config([], [f"OfflineData.subset='{subset}'"], offline=True)
    with pytest.raises(UserError, match="'1%'"):
        select_data(config, [data], folder)
    begin(folder, select_data(load_config([], [], offline=True), [data], None))
    assert select_data(config, [data], folder).data.num_steps == 5
