"""The built-in methods by name, each as `module:class` within this package.

Nothing here imports torch, so that the command's help can list them at once.
"""

import pkgutil
from typing import Any

_UNTRAINED = {
    "ncc": "heads.ncc:Ncc",
    "pa": "heads.pa:Pa",
    "mokd": "heads.mokd:Mokd",
    "ssl-hsic": "heads.ssl_hsic:SslHsic",
    "auto": "auto:Auto",
    "whitened": "auto:Whitening",
    "mahalanobis": "heads.mahalanobis:Mahalanobis",
    "logistic": "heads.logistic:Logistic",
    "svm": "heads.svm:Svm",
    "knn": "heads.knn:Knn",
    "sur": "heads.sur:Sur",
    "tsa": "tuned.tsa:Tsa",
    "finetune": "tuned.finetune:Finetune",
    "lora": "tuned.lora:Lora",
    "copa": "heads.copa:Copa",
    "copa-tsa": "tuned.copa_tsa:CopaTsa",
}
_META_LEARNED = {
    "urt": "meta.urt:Urt",
    "cnaps": "meta.cnaps:Cnaps",
    "simple-cnaps": "meta.simple_cnaps:SimpleCnaps",
    "tri-m": "meta.tri_m:TriM",
    "flute": "meta.flute:Flute",
    "proto-maml": "meta.proto_maml:ProtoMaml",
    "alfa": "meta.alfa:Alfa",
    "protonet-euclidean": "meta.protonet_euclidean:ProtonetEuclidean",
    "finetune-linear": "meta.finetune_linear:FinetuneLinear",
}
# Ways to train a backbone, which any method can then use.
_OBJECTIVES = {"classification": "meta.objectives:Classification", "protonet": "meta.objectives:Protonet"}

METHODS = _UNTRAINED | _META_LEARNED  # for `evaluate` and `fit`
TRAINABLE = _OBJECTIVES | _META_LEARNED  # for `train`


def method_class(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{(METHODS | TRAINABLE)[name]}")


def is_built_in(method: object) -> bool:
    return (
        f"{type(method).__module__}:{type(method).__name__}".removeprefix(f"{__package__}.")
        in (METHODS | TRAINABLE).values()
    )
