"""Groups pointwise and reduction ops into kernels."""
