"""Run directories: manifests, stored models, gates, publishing and retention."""
