"""A bundle as a folder: reading it, staging new files, and committing them all at once."""
