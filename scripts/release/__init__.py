"""The parts of compare_release.py."""
