"""Learning on the device: building the programs in train/, and running them with nothing but an engine."""
