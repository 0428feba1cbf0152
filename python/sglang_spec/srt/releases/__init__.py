"""All that differs between the SGLang releases that we support. No other code tests a version.

Each release has a module with the same public names, and `current` is that of the installed one.
`targets` says where each release has the functions that `srt/patches/` hooks.
"""
