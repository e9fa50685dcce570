"""Putting a bundle to work: answering requests, and packages for other servers and for apps."""
