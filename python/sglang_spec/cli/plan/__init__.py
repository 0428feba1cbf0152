"""Estimates what speculation would bring, from names alone or from what was measured."""
