"""The jobs that the API and the command line offer, put together from the layers below."""
