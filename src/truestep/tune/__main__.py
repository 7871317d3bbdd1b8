"""How `tune` starts a run of the script. This is no command for users."""

import sys

from truestep.tune.child import main

if __name__ == "__main__":
    main(sys.argv[1])
