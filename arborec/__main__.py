import sys

from arborec.cli import main

sys.exit(main())
