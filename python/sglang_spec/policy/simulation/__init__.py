"""Runs the real policies on a made-up clock and model, for `sglang-spec plan` and the tests."""
