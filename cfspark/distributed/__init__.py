"""Distributed values on Spark: the session, stages, collectives and the matrix product."""
