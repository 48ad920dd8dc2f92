"""What runs in the child processes that hold llguidance. Nothing here may import torch or NumPy."""
