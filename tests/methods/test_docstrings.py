import doctest
import importlib
import inspect

import numpy as np
import pytest
import torch

from arborec.baselines import WRMF
from arborec.config.registry import BUILT_IN_CLASSES
from arborec.model import Trainable
from arborec.settings import build_settings_class

METHODS = [
    *(
        component
        for component_type in ("backbone", "ssl", "loss")
        for component in BUILT_IN_CLASSES[component_type].values()
    ),
    *(
        component
        for component in BUILT_IN_CLASSES["baseline"].values()
        if issubclass(component, Trainable)
    ),
    WRMF,
]
OTHER_MODULES = [
    "backbones.base",
    "graph",
    "losses.base",
    "losses.contrastive",
    "model",
    "module",
    "ssl.edges",
    "training.build",
]


@pytest.mark.parametrize(
    "name", [*(m.__module__ for m in METHODS), *(f"arborec.{name}" for name in OTHER_MODULES)]
)
def test_module_doctests_pass(name):
    module = importlib.import_module(name)
    failed, attempted = doctest.testmod(module, extraglobs={"np": np, "torch": torch})
    assert attempted and not failed


@pytest.mark.parametrize("method", METHODS)
def test_method_docstring_links_paper_and_documents_each_option(method):
    module = inspect.getmodule(method)
    assert "https://" in module.__doc__ or module.__name__.endswith(".base")
    assert [
        name
        for name in build_settings_class(method).model_fields
        if f" {name}: " not in method.__doc__
    ] == []
