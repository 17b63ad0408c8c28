"""What a position encoding does as videos get longer: `experiment` trains small models, `contrast` none.

Nothing is imported here, so that the command line's help does not wait for torch.
"""
