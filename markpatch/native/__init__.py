"""Builds and finds markpatch's compiled C, which comes from the package or else from a compiler."""
