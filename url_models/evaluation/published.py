"""Accuracies as the papers report them, to set beside a run's own. This project has not reproduced them."""

SOURCE = (
    "Published figures are from Tian et al. (ICML 2024): ResNet-18 on the whole of Meta-Dataset, 600 standard "
    "episodes, the mean of five seeds. They were not measured here."
)
_COLUMNS = ("URL + pa", "URL + mokd", "ImageNet only + pa", "ImageNet only + mokd")
_BY_DOMAIN = {
    "ilsvrc_2012": (57.3, 57.3, 57.3, 57.3),
    "omniglot": (94.1, 94.2, 69.4, 70.9),
    "aircraft": (88.2, 88.4, 57.6, 59.8),
    "cu_birds": (80.2, 80.4, 72.9, 73.6),
    "dtd": (76.2, 76.5, 75.2, 76.1),
    "quickdraw": (82.2, 82.2, 57.9, 61.2),
    "fungi": (68.7, 68.6, 46.2, 47.0),
    "vgg_flower": (91.9, 92.5, 86.9, 88.5),
    "traffic_sign": (63.3, 64.5, 61.2, 61.6),
    "mscoco": (54.2, 55.5, 53.0, 55.3),
    "mnist": (94.7, 95.1, 86.2, 88.3),
    "cifar10": (71.9, 72.8, 69.5, 72.2),
    "cifar100": (62.9, 63.9, 62.0, 63.1),
}
COLUMNS = [f"{name} (published)" for name in _COLUMNS]
FIGURES = {domain: dict(zip(COLUMNS, figures, strict=True)) for domain, figures in _BY_DOMAIN.items()}
