"""Source lines and inlining, read with pyelftools."""
