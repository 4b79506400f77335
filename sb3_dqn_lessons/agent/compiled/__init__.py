"""Everything that needs to know Numba. It only makes the agent faster, so a student can skip this folder."""
