"""One module for each job of the public API. `markpatch` exports their functions."""

import os

PathLike = str | os.PathLike[str]
