"""Code that the test files share."""
