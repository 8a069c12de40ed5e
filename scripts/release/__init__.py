"""The parts of compare_release.py."""

NEW_ARRAYS = ("running_checksum",)  # Of a sidecar. The release writes none of these.
