"""Read the learning curves that a run has left on disk."""
