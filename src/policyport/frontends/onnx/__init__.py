"""Build in a graph that another exporter wrote."""
