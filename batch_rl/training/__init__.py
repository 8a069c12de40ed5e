"""How a run works. Start with `online.py`, and then read its twin `offline.py`. `loop.py` drives both."""
