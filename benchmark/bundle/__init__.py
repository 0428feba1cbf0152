"""The GPU checks, packed for a machine that has PyTorch, but neither SGLang nor a network."""
