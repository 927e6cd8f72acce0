"""NumPy and Numba kernels on single blocks. Nothing here imports Spark."""
