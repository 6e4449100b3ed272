"""One batched guard step, tensors in and out. Knows no engine."""
