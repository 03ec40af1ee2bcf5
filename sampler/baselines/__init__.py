"""Stored measurements, and comparing new ones with them."""
