"""The text side of a model that matches images with texts, such as CLIP or SigLIP."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import probe_image
from url_models.backbones.hub import offline_if_unreachable
from url_models.backbones.huggingface import NO_HUB_CODE, Processed
from url_models.data.preprocessing import PillowTransform, batched
from url_models.errors import UserError, first_line, is_out_of_memory
from url_models.progress import progress

_PROMPTS = ("{}", "a photo of a {}.")
_MOST_TOKENS, _NAMES_AT_ONCE = 77, 8


class NameFeatures(NamedTuple):
    """An image's logit for a name is the product of the name's vector with the unit vector of projection · feature."""

    vectors: Tensor  # (names, e): unit rows, times the model's own scale
    projection: Tensor | None  # (e, d). None stands for the identity


def require_text_side(backbone: Backbone) -> None:
    model = getattr(backbone.network, "model", None)
    if not backbone.origin.get("pretrained") or not getattr(model, "has_text_side", False):
        name = backbone.origin.get("pretrained", "This backbone")
        raise UserError(
            f"{name} has no text side, so it can't read the classes' names. Leave out the backbone, or give a CLIP or "
            "SigLIP model from Hugging Face as the first one."
        )


@torch.no_grad()
@torch.random.fork_rng([])
def read_names(backbone: Backbone, names: Sequence[str]) -> NameFeatures:
    """Load the whole model, and average each name's features over a few prompts. The model is not kept."""
    source, probe = backbone.origin["pretrained"], [probe_image()]
    try:
        with offline_if_unreachable(source):
            model, processor = _whole_model(source)
        pixels = processor.image_processor(probe, return_tensors="pt")
        outputs = [
            model(**_tokens(model, processor.tokenizer, group), **pixels)
            for group in progress(list(batched(names, _NAMES_AT_ONCE)), "reading names")
        ]
        texts = functional.normalize(torch.cat([output.text_embeds for output in outputs]))
        image = functional.normalize(outputs[0].image_embeds)[0]
        scale = _slope(texts @ image, torch.cat([output.logits_per_image[0] for output in outputs]))
    except ImportError as error:
        raise UserError(
            f"Reading names with {source} needs an extra. In the checkout: pip install '.[huggingface]'"
        ) from error
    except Exception as error:  # a model of another kind, or a damaged file, can raise nearly anything
        if isinstance(error, UserError | Warning) or is_out_of_memory(error):
            raise
        raise UserError(
            f"Can't read the classes' names with {source}: {first_line(error)}. Check its tokenizer and the connection."
        ) from error
    projection = getattr(getattr(model, "visual_projection", None), "weight", None)
    if "image_size" in backbone.origin:  # which moves the features, so check them at the published size
        backbone = Backbone(backbone.network, PillowTransform(Processed(processor.image_processor)))
    feature = backbone.embed(probe).cpu()[0]
    if projection is not None and projection.shape[1:] == feature.shape:
        feature = projection @ feature
    if feature.shape != image.shape or not functional.cosine_similarity(feature, image, dim=0) > 0.99:
        raise UserError(
            f"The backbone's features are not those that {source} matches with texts. Give that model as it is, "
            "with no transform of your own."
        )
    vectors = scale * functional.normalize(texts.unflatten(0, (len(names), -1)).mean(1))
    return NameFeatures(vectors, None if projection is None else projection.detach())


def _whole_model(source: str) -> tuple[Any, Any]:
    import transformers

    model, loading = transformers.AutoModel.from_pretrained(source, output_loading_info=True, **NO_HUB_CODE)
    if loading["missing_keys"]:
        raise UserError(f"{source} lacks weights of its text side, which would be left random. Save it again whole.")
    return model.float().eval(), transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)


def _tokens(model: Any, tokenizer: Any, names: Sequence[str]) -> Any:
    """SigLIP was trained on lower case, padded to its full length, and needs both. Other models don't mind.

    Its tokenizer deletes punctuation, which would join the words on either side of a hyphen or a slash.
    """
    length = min(model.config.text_config.max_position_embeddings, tokenizer.model_max_length, _MOST_TOKENS)
    prompts = [
        prompt.format(re.sub(r"(?<=\w)[-‐–/+&,;:](?=\w)", " ", name.lower())) for name in names for prompt in _PROMPTS
    ]
    if long := [prompt for prompt in prompts if len(tokenizer(prompt, verbose=False).input_ids) > length]:
        raise UserError(f"The description {long[0][:40]!r}… is over the model's limit of {length} tokens. Shorten it.")
    return tokenizer(prompts, padding="max_length", max_length=length, return_tensors="pt")


def _slope(cosines: Tensor, logits: Tensor) -> float:
    """Measure the model's scale, as each family stores it in its own way, and some add a bias."""
    cosines = cosines.double() - cosines.double().mean()
    return float(cosines @ logits.double() / cosines.square().sum())
