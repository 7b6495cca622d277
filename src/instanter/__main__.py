"""`python -m instanter`."""

from instanter.cli import main

if __name__ == "__main__":
    main()
