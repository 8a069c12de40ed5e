import jax, optax


def descend(loss_fn, variables, opt_state, optimizer):
    (loss, aux), grads = jax.value_and_grad(loss_fn, has_aux=True)(variables)
    updates, opt_state = optimizer.update(grads, opt_state, variables)
    return optax.apply_updates(variables, updates), opt_state, loss, aux
