"""Serves E2B's code interpreter protocol inside a sandbox, on Jupyter kernels."""
