"""The ops as functions of arrays: over XLA FFI or in `jax.numpy`, batched and sharded."""
