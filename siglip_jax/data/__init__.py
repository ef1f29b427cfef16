"""Image-text pairs: reading, decoding, tokenising and batching."""
