"""What a position encoding does as videos get longer: `experiment` trains small models, `contrast` none.

Nothing is imported here, so that a worker process is set up before it spends seconds on loading torch.
"""
