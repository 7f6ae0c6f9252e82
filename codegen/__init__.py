"""From the IR to source text: the host program and its kernels."""
