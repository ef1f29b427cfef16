"""The run folder: its files, and the rules for resuming in it."""
