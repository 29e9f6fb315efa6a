"""Flash attention in Triton. Only `ops` and `call` can be imported without Triton."""
