import sys

from dra_driver.cli.main import main

sys.exit(main())
