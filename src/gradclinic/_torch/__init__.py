"""The seam to torch's private API: `tensors`, `autograd` and `patching`."""
