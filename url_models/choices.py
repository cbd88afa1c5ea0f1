"""Names and defaults that the command's help shows. Nothing here imports torch, so that the help comes at once."""

VERSION = "0.1.0"
DEFAULT_BACKBONE = "facebook/dinov2-small"
RESIZES = ("squash", "pad", "crop", "backbone")
THRESHOLD = 0.05  # of familiarity
ARCHITECTURES = ("resnet18", "conv4", "meta-dataset-resnet18", "wide-resnet")

# Each method's name, and its place in url_models.methods.
METHODS = {
    "ncc": "ncc:Ncc",
    "pa": "pa:Pa",
    "mokd": "mokd:Mokd",
    "ssl-hsic": "ssl_hsic:SslHsic",
    "auto": "auto:Auto",
    "whitened": "whitened:Whitening",
    "mahalanobis": "mahalanobis:Mahalanobis",
    "logistic": "logistic:Logistic",
    "svm": "svm:Svm",
    "knn": "knn:Knn",
    "sur": "sur:Sur",
    "tsa": "tsa:Tsa",
    "finetune": "finetune:Finetune",
    "copa": "copa:Copa",
    "copa-tsa": "copa_tsa:CopaTsa",
    "urt": "urt:Urt",
    "cnaps": "cnaps:Cnaps",
    "simple-cnaps": "simple_cnaps:SimpleCnaps",
    "tri-m": "tri_m:TriM",
    "flute": "flute:Flute",
    "proto-maml": "proto_maml:ProtoMaml",
    "alfa": "alfa:Alfa",
    "protonet-euclidean": "protonet_euclidean:ProtonetEuclidean",
    "finetune-linear": "finetune_linear:FinetuneLinear",
}
# Ways to train a backbone, which any of the above can then use.
OBJECTIVES = {"classification": "classification:Classification", "protonet": "protonet:Protonet"}
TRAINABLE = (
    "classification",
    "protonet",
    "urt",
    "cnaps",
    "simple-cnaps",
    "tri-m",
    "flute",
    "proto-maml",
    "alfa",
    "protonet-euclidean",
    "finetune-linear",
)
