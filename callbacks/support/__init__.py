"""Internal modules of the callbacks. The public names are in the parent package."""
