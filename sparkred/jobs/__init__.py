"""The spark-submit entry point.

spark-submit puts a script's directory on `sys.path`, so this directory must contain no module that could shadow a
library, as `sparkred/sklearn` would.
"""
