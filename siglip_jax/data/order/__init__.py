"""Which record comes when in training. `sampling.Sampler` is the way in."""
