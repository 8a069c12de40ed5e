"""From gin files and flags to one checked `Config`. `load.py` is the place to start reading."""
