"""Print the path of the spark-submit entry point, for `python -m sparkred.jobs`."""

from sparkred.jobs import run

print(run.__file__)
