"""Dense reference implementations of every formula: the oracle for the tests.

Nothing here imports cfspark. Matrices are users × items, and NaN marks a missing value.
"""
