"""`sglang-spec train`."""
