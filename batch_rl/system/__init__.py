"""The machine: its cores, memory, GPUs and signals. Imports no JAX."""
