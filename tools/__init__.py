"""Programs for developing markpatch. They are not installed."""
