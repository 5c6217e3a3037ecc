"""Gives each Python that launch.py starts the mock's arithmetic, once it has imported torch."""

import importlib.machinery
import sys


class AfterTorch:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch" or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        load = spec.loader.exec_module

        def load_both(module):
            load(module)
            importlib.import_module("mock_kernels").install()

        spec.loader.exec_module = load_both
        return spec


sys.meta_path.insert(0, AfterTorch)
