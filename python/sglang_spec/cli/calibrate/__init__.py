"""`sglang-spec calibrate`."""
