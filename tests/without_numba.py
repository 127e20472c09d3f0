"""`pytest -p without_numba`: importing Numba fails, as where it is not installed."""

import sys

sys.modules["numba"] = None
