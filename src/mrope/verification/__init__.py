"""Checking another implementation of a scheme, and naming what is wrong with it."""
