"""Comparing runners with the original. The result is a Report, which is plain data."""
