"""Run any sparkred command on the session of spark-submit.

Usage: spark-submit jobs/run.py COMMAND [arguments]
"""

from sparkred.jobs.run import run_job

if __name__ == "__main__":
    run_job()
