"""The machine and the terminal: cores, memory, GPUs, signals and progress bars. Imports no JAX."""
