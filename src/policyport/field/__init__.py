"""Logs from the field: reading one, replaying it in a bundle, and finding what is wrong with it."""
