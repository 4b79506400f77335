"""The lessons' claims, each with a test that is stated before it is run."""
