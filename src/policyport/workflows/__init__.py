"""One function for each command, put together from the layers below."""
