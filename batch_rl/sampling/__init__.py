"""Turns steps that were drawn at random into batches. Imports neither JAX nor gin."""
