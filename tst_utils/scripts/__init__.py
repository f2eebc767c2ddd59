"""train_base.py, train_head.py and evaluate.py as modules, so that `tst`, the studies and the demo run those files.

A wheel has them in this folder, where evaluate.py cannot hide the library of that name. A clone has them in its root.
"""

from pathlib import Path

if not Path(__file__).with_name("train_base.py").exists():
    __path__.append(str(Path(__file__).parents[2]))
