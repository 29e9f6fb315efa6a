"""The ops of a mixture of experts: Triton kernels, and their PyTorch references."""
