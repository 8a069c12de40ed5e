"""Turns steps that were drawn at random into batches. Imports neither JAX nor gin.

1. The *index* (`index.py`) finds each drawn step, and reads the actions and rewards that follow it (`steps.py`).
2. The *plan* (`plan.py`) works out returns and terminals from those, and which frames each example needs.
3. A *frame store* (`stores.py`, `tile_store.py`) fetches those frames, perhaps later and on threads (`gather.py`).

An online replay has its own first part, which is its window. It shares the other two.
"""
