"""The Cholesky factorisation, and solves by it."""
