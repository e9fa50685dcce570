"""Reading the pickles in checkpoints as data, with none of their code run."""
