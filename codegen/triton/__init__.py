"""Triton kernels, generated from fused regions."""
