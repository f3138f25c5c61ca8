"""SHIM"""

from tfmetal_setup.planning.fit import on_top_of

__all__ = ["on_top_of"]
