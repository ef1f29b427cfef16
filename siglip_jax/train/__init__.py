"""The trainer. Begin with `fit.py`, then `loop.py` and `step.py`."""
