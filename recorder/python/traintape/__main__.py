"""`python -m traintape train.py` records a script without any edit to it."""

from traintape._launch.command import main

if __name__ == "__main__":
    main()
