"""What speculation would bring, by a closed formula, for `sglang-spec plan`. See docs/plan.md."""
