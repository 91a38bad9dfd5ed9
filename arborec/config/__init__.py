"""The settings of a run, the component registry, and recipes."""
