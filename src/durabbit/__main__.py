import sys

from durabbit.cli import main

sys.exit(main())
