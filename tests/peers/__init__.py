"""Our bytes against those of the real libraries, on the CPU. `make test-peers` installs and runs them."""

import os

# On some CPUs, importing bitsandbytes would download a kernel. The hub reads this once, at its own import.
os.environ["HF_HUB_OFFLINE"] = "1"
