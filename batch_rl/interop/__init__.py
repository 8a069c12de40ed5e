"""Bridges to other tools. Import the one you need: `dopamine`, `torch` or `d3rlpy`."""
