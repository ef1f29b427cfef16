# No bias to calibrate, and one moment for each weight. Neither changes what a bucket must do.
QUICK_TO_COMPILE = {"loss.bias": -3, "optimizer.kind": "lion"}
