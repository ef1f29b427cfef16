"""The models that can be trained, each seen as a function of named arrays."""
