"""One reader for each kind of SOURCE."""
