"""The settings of a run, and how the arguments of `fit` become them."""
