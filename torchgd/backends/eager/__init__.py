"""The backend for tensors that no kernel can take: torch's own operations run each stage."""
