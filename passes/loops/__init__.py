"""Makes a loop of equal layers, so that the passes up to partitioning work on one of them."""
