"""One file per model, behind the interface in `base`."""
