"""Several fused optimizers as one."""
