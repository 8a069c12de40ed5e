"""`python -m batch_rl` is `batch-rl`."""

from batch_rl.cli import main

if __name__ == "__main__":
    main()
