"""Turns probe points into ordinary markers, with a site, a table and a call path in added code."""
