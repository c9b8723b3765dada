import sys

from jaxort import cli

sys.exit(cli.main())
