"""A few eigenpairs of a Hermitian matrix, and their derivatives."""
