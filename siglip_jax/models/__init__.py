"""The Flax towers."""
