"""What a patched probe needs in a scratch region: the probe dispatcher, stubs, descriptors and marker records."""
