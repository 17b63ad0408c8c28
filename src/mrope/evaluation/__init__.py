"""`evaluate`: how well trained checkpoints find what is planted in ever longer videos."""
