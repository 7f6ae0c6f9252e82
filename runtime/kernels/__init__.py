"""Launching, tuning and interpreting generated Triton kernels."""
