collect_ignore = ["run_transformers.py"]  # it imports torch
