collect_ignore = ["run_transformers.py", "run_backbones.py"]  # they import torch
