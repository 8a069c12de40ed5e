import flax.linen as nn, jax, jax.numpy as jnp


class NatureTorso(nn.Module):
    kernel_init: jax.nn.initializers.Initializer = nn.initializers.xavier_uniform()

    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        x = states.astype(jnp.float32) / 255
        for n, k, s in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            x = nn.relu(nn.Conv(n, (k, k), (s, s), kernel_init=self.kernel_init)(x))
        return nn.relu(nn.Dense(512, kernel_init=self.kernel_init)(x.reshape(len(x), -1)))
