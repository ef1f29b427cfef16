"""The back end for NVIDIA Hopper GPUs. Importing its modules loads Pallas."""
