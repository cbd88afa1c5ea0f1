"""Pretrained models from timm and Hugging Face, each with the preprocessing that it was published with."""

from typing import Any

from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.data.preprocessing import PillowTransform
from url_models.errors import UserError


def timm_transform(network: nn.Module) -> PillowTransform:
    """The network's own transform if it is timm's, and otherwise ImageNet's usual one at 224 pixels."""
    from timm import data

    config = data.resolve_data_config(pretrained_cfg=getattr(network, "pretrained_cfg", {"crop_pct": 0.875}))
    return PillowTransform(data.create_transform(**config))


def load_pretrained(name: str) -> Backbone:
    try:
        network, transform = _from_timm(name) if name.startswith("timm/") else _from_transformers(name)
    except UserError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"{name} is not a file here, and did not load as a timm or Hugging Face vision model: "
            f"{str(error).strip().splitlines()[0]} Check the name and the connection."
        ) from error
    return Backbone(network, transform, origin={"pretrained": name}).eval()


def _from_timm(name: str) -> tuple[nn.Module, PillowTransform]:
    import timm

    network = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0)
    return network, timm_transform(network)


class _ImageFeatures(nn.Module):
    """A Hugging Face model's pooled output, or its class token where no trained pooler exists."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> Any:
        output = self.model(pixel_values=batch)
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output
        hidden = output.last_hidden_state
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))


def _from_transformers(name: str) -> tuple[nn.Module, PillowTransform]:
    try:
        import transformers
    except ImportError as error:
        raise UserError(
            f"{name} is not a file here. If it is a Hugging Face model, in the checkout: pip install '.[huggingface]'"
        ) from error
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    model, loading = transformers.AutoModel.from_pretrained(name, output_loading_info=True, trust_remote_code=False)
    if any(key.startswith("pooler.") for key in loading["missing_keys"]):
        model.pooler = None  # it would be random, and different on every load
    transform = PillowTransform(lambda image: processor(image, return_tensors="pt")["pixel_values"][0])
    return _ImageFeatures(getattr(model, "vision_model", model)).float(), transform
