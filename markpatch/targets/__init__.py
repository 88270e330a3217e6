"""What patching can change. Each is a markpatch.patching.target.Target."""
