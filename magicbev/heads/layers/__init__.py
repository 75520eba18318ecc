"""Layers for any head that needs them."""
