"""Exact, sparse re-ranking and scoring: tensors in, tensors out, on any device.

Q is the number of queries, G the gallery's size, N = Q + G, and D the width of a feature.
"""
