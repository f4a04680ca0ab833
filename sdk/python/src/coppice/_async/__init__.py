"""The asynchronous SDK. `scripts/generate.py` translates it into `_sync`, all but `runtime`."""
