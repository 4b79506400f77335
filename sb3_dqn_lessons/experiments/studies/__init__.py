"""Many runs: their plan, their workers and their results."""
