"""What can be put at a patch site, other than a probe."""
