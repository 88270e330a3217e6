"""The rules of `audit`, which check that markers are placed and ordered correctly. A rule yields findings.

audit.py                          runs the rules of findings.py; preflight.py runs those that `enable` needs
table_rules.py, flag_rules.py     decide from the tables alone
placement.py, bad_targets.py      follow the code of each site (sites.py), unless fast_path.py finds it plainly sound
store_order.py, load_order.py     look for missing barriers, by memory_order.py
documents.py, sarif.py            write the findings; baseline.py accepts known ones
"""
