"""Resolve packages on top of a stack, before anything changes, and install the result.

sources.py  which index or folder each package may come from
solver.py   questions for uv's resolver
resolve.py  what to ask it, so that the stack stays and no installed package breaks
result.py   its answer, and how to install that
"""

from tfmetal_setup.install.resolution.resolve import count_without_wheels, resolve, unavailable
from tfmetal_setup.install.resolution.result import Resolution

__all__ = ["Resolution", "count_without_wheels", "resolve", "unavailable"]
