"""The parts of `cpu_offload`."""
