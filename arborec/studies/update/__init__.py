"""`arborec update`: add new rows to a finished run, and continue from its weights."""

from arborec.studies.update.run import update

__all__ = ["update"]
