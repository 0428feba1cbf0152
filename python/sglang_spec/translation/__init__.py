"""Lets a drafter serve targets that have other tokenizers. The two sides meet in bytes of text."""
