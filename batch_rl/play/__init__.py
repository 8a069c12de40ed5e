"""Playing. Start with `driver.py`, which training, evaluation and `collect` all play through."""
