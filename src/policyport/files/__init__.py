"""Reading files from strangers as plain data, within the limits and with none of their code run."""
