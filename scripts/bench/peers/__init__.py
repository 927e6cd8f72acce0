"""The same job in each peer: cosine on binary data, with unseen items ranked by summed similarity.

Each module takes a CSV file and an output directory. The file has a header and distinct pairs, with
user and item as its first columns. The module writes lists.parquet, with at least user_id and
item_id, and optionally steps.json, with the seconds of each step.
"""

NEIGHBOUR_COUNT = 100
K = 10
ALS_SETTINGS = {"factors": 64, "regularization": 0.1, "confidence": 4}
MAX_EVALUATED_USER_ID = 5000
"""ALS is evaluated on the users with ids up to this value."""
