"""What several verbs of the public API share."""
