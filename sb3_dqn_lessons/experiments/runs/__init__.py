"""One run: its training, its directory and its logs."""
