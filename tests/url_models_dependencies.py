"""Fails to import without what `url_models` needs. Its tests begin with `pytest.importorskip` of this module."""

import importlib.util

NEEDED = "torchvision timm PIL sklearn scipy threadpoolctl matplotlib jinja2 tensorboard tqdm typer pydantic"
for name in NEEDED.split():
    if not importlib.util.find_spec(name):
        raise ModuleNotFoundError(f"url_models needs {name}", name=name)
