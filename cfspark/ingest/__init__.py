"""Source discovery, CSV dialect detection, column mapping, parsing and validation.

The driver reads only the first lines of each file. Importing this package does not import Spark.
"""
