"""The rules of `audit`, which check that markers are placed and ordered correctly. A rule yields findings."""
