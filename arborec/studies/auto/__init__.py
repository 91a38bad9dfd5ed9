"""The best lists from one call: several rankers, and a blend of them that validation chooses.

`plan` says which parts suit the data and what they cost. `selection` fits them within the time,
`blending` weighs them, `stages` refits, tests and saves the result, and `run` is the entry point.
"""

from arborec.studies.auto.run import auto

__all__ = ["auto"]
