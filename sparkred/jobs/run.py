"""Run any sparkred command on the session of spark-submit.

Usage: spark-submit "$(python -m sparkred.jobs)" COMMAND [arguments]
"""

from sparkred.cli.main import main

if __name__ == "__main__":
    main(master="session")
