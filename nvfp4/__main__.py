import sys

from nvfp4.cli import main

sys.exit(main())
