"""Users' own Python modules: finding them, deciding whether to trust them, and pointing errors at them."""
