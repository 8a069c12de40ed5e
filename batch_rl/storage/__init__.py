"""The format of a run folder, and the code that reads and writes it. Imports neither JAX nor gin.

docs/format.md describes the files. These words are used throughout:

- A shard is the whole episodes that ended in one iteration, stored as six files in Dopamine's layout of 2019.
- A sidecar is a shard's seventh file. It holds what that layout lacks, such as unclipped rewards and start states.
- The manifest is a run's manifest.json, which has its settings and lists its finished shards with their checksums.
- A row is one entry of a shard's arrays. An episode has `stack_size - 1` blank rows, and then a row per step.
- A block is up to 16 rows of one episode's frames. It is compressed as one gzip member, so it can be read alone.
- A compact export is a copy of a run without its frames, which `batch-rl rebuild` restores by replaying the actions.
"""
