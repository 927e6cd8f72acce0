"""Collaborative filtering as a batch job on Apache Spark.

The Python API is in `cfspark.api`. This package re-exports its names, importing them lazily.
"""

from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "ALS", "EASE", "Blend", "Covisitation", "Fitted", "History", "InputError", "ItemKNN", "Popular",
    "RP3Beta", "Random", "Repurchase", "UserKNN", "compare", "load",
]  # fmt: skip

if TYPE_CHECKING:
    from cfspark.api import (
        ALS,
        EASE,
        Blend,
        Covisitation,
        Fitted,
        History,
        ItemKNN,
        Popular,
        Random,
        Repurchase,
        RP3Beta,
        UserKNN,
        compare,
        load,
    )
    from cfspark.common.errors import InputError
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'cfspark' has no attribute '{name}'")

        from cfspark import api

        return getattr(api, name)
