"""The Nature torso and its fused gradient step, on sparse C++ kernels for the CPU.

Private, with all its modules. `batch_rl.agents` exports `NatureTorso`.
"""
