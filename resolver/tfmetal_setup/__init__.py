"""Give a Mac a TensorFlow that imports, trains on the GPU and computes the right numbers.

Every function returns a frozen dataclass or raises `SetupError`, and none prints. Progress goes to the
`tfmetal_setup` logger.
"""

import lazy_loader

# __init__.pyi lists the API. Each module loads on first use, which keeps the quick commands quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
