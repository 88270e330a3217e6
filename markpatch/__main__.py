import sys

from markpatch.cli import main

sys.exit(main())
