"""The dataset format: writing, reading and sampling. Imports neither JAX nor gin.

The public names are exported by `batch_rl`.
"""
