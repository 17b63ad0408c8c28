"""What any experiment of many runs needs: intervals, a folder to resume from, worker processes and plots.

Nothing is imported here, so that a worker process is set up before it spends seconds on loading torch.
"""
