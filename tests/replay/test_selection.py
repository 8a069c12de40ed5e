from helpers import toy_episode, write_toy

from batch_rl import open_dataset
from batch_rl.config.load import load_config
from batch_rl.replay.selection import select_data


def test_a_runs_seed_picks_the_subset_that_the_reader_gives_for_that_seed(tmp_path):
    data = open_dataset(write_toy(tmp_path, [toy_episode(n, 1, [n]) for n in range(20)]))
    picked = []
    for seed in (1, 2):
        config = load_config([], [f"Runner.seed={seed}", "OfflineData.subset='25%'"], offline=True)
        picked.append(select_data(config, [tmp_path], None).data.returns.tolist())
        assert picked[-1] == data.subset("25%", seed).returns.tolist()
    assert picked[0] != picked[1]
