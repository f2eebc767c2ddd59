"""With this folder on PYTHONPATH, every Python process believes that it has two T4s."""

import pretend_gpu

pretend_gpu.install()
