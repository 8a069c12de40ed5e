"""The Nature torso and its gradient step, on sparse C++ kernels for the CPU. docs/kernels.md explains them.

This is only the fast path of `agents.NatureTorso`, and nothing in it is public. Its modules share these words:

- The *torso* is the Nature DQN's three convolutions and its dense layer of 512 units.
- The *dense kernel* is that layer's weight matrix. It has one row per input, and holds most of the weights.
- The *tape* is what a forward pass saves for the backward pass.
- The *fused step* is a backward pass that also applies the optimiser's update, in place.
- A *memo* holds the activations of the last states acted in, so that only what has changed is recomputed.
"""
