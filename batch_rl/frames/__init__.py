"""The work that is done on every frame: shrinking screens, inflating blocks, cutting tiles and stacking.

Each piece has a native version in csrc/, which takes a whole batch per call and releases the GIL, and a plain one
in Python that gives the same bytes. Installs without a compiler use the plain ones, and the tests compare
the two.
"""
