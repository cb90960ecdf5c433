"""An empty torchvision, in which every submodule and name exists.

SGLang imports torchvision even for a text model, and the real one on PyPI loads only beside the
CUDA build of torch, which is 5 GB. `install-host` copies this file into SGLang's venv.
"""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

__path__ = []
__version__ = "0"


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock(name=name)


class _Submodules:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith("torchvision.") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
