"""`batch-rl bench`: measures this machine's speed, and projects a whole run from it."""
