"""spmm and sddmm, the products of a pattern with dense arrays."""
