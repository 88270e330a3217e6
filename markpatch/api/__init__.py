"""The Python API. Each verb has a module of its name, whose functions return data. `markpatch` exports them."""

import os

PathLike = str | os.PathLike[str]
