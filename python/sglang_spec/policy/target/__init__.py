"""What a target decides: what to ask for, whether to wait, and what to verify."""
