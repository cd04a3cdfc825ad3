"""The tasks of a hyperparameter sweep. What they decide is in `_sweeps`."""
