"""compare_models on models as people have them, each against its plain twin."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional

import fastkernels as fk
from tests.helpers import assert_close
from tests.kernels.test_sequences import MASK, Text, plain_rows

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def network():
    return nn.Sequential(nn.Sequential(nn.Linear(8, 16), nn.ReLU()), nn.Linear(16, 4)).eval()


def assert_twins(plain, other, batches, tolerance=1e-5, **options):
    expected, found = (fk.compare_models(plain, model, batches, **options) for model in (plain, other))
    assert (found.layers_b, found.names) == (expected.layers_b, expected.names)
    assert_close(found.matrix, expected.matrix, tolerance)


def compiled_whole(model):
    return torch.compile(model, backend="eager", fullgraph=True)


def compiled_in_place(model):
    model[0].compile(backend="eager", fullgraph=True)
    return model


def compiled_part(model):
    model[0] = torch.compile(model[0], backend="eager")
    return model


def parametrised(model):
    for layer in (model[0][0], model[1]):
        nn.utils.parametrizations.weight_norm(layer)
    return model


def offloaded(model):
    for layer in (model[0][0], model[1]):
        stored = dict(layer._parameters)
        layer._parameters.update(empty := {name: nn.Parameter(weight.to("meta")) for name, weight in stored.items()})
        layer.register_forward_pre_hook(lambda module, _, own=stored: module._parameters.update(own))
        layer.register_forward_hook(lambda module, *_, own=empty: module._parameters.update(own))
    return model


@pytest.mark.parametrize(
    "wrap", [compiled_whole, compiled_in_place, compiled_part, parametrised, offloaded, nn.DataParallel]
)
def test_wrapped_and_already_run(wrap):
    plain, batches = network(), torch.randn(2, 16, 8)
    other = wrap(copy.deepcopy(plain))
    with torch.no_grad():
        other(batches[0])
    assert_twins(plain, other, batches)
    assert_twins(plain, other, batches, layers_b=["0.*", "1"])


def test_names_that_have_the_wrapper_in_them():
    plain, batches = network(), torch.randn(1, 16, 8)
    found = fk.compare_models(plain, compiled_whole(plain), batches, layers_a="1", layers_b="_orig_mod.1")
    assert_close(found.matrix, [[1.0]], 1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantised():
    plain, batches = network(), torch.randn(2, 16, 8)
    assert_twins(plain, quantization.quantize_dynamic(plain, {nn.Linear}), batches, 0.01)
    plain = nn.Sequential(quantization.QuantStub(), plain, quantization.DeQuantStub())
    observed = copy.deepcopy(plain)
    observed.qconfig = quantization.default_qconfig
    (observed := quantization.prepare(observed))(batches.flatten(0, 1))
    assert_twins(plain, observed, batches)
    assert_twins(plain, quantization.convert(observed), batches, 0.01)


def test_what_cannot_be_read_is_named():
    plain, batches = network(), torch.randn(1, 16, 8)
    with pytest.raises(ValueError, match="TorchScript"):
        fk.compare_models(plain, torch.jit.script(plain), batches)
    with pytest.warns(UserWarning, match=r"\['0'\]"):
        assert fk.compare_models(plain, nn.Sequential(torch.jit.script(plain[0]), plain[1]), batches).layers_b == ["1"]


def test_attention_is_a_layer_though_it_has_a_child():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert "self_attn" in fk.compare_models(model, model, torch.randn(1, 6, 5, 8)).layers_a


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Tanh()

    def forward(self, x, gate=1):
        return self.layer(x * gate)


class PassesOn(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, **others):
        return self.inner(x, **others)


def test_a_wrapper_passes_on_what_its_model_takes():
    batch = {"x": torch.randn(9, 4), "gate": torch.randn(9, 4), "labels": torch.arange(9), "idx": torch.arange(9)}
    assert_close(fk.compare_models(Gated(), PassesOn(PassesOn(Gated())), [batch]).matrix, [[1.0]], 1e-5)


class Prompted(nn.Module):
    def __init__(self, inner, shows_mask):
        super().__init__()
        self.inner, self.shows_mask, self.last = inner, shows_mask, nn.Identity()

    def forward(self, x, attention_mask):
        mask = functional.pad(attention_mask, (3, 0), value=1) if self.shows_mask else None
        return self.last(self.inner(functional.pad(x, (0, 0, 3, 0), value=9), attention_mask=mask))


@pytest.mark.parametrize("pool", [None, "tokens", "first"])
def test_a_soft_prompt(pool):
    plain, batch = Text(), {"x": torch.randn(8, 6, 5), "attention_mask": MASK}
    options = {"layers_a": "blocks.*", "layers_b": "inner.blocks.*", "pool": pool}
    expected = fk.compare_models(plain, plain, [batch], blocks=True, pool=pool).matrix
    assert_close(fk.compare_models(plain, Prompted(plain, True), [batch], **options).matrix, expected, 1e-5)


def test_tokens_that_no_mask_fits_are_left_out_by_name():
    plain, batch = Text(), {"x": torch.randn(8, 6, 5), "attention_mask": MASK}
    with pytest.warns(UserWarning, match="inner.blocks.0.0"):
        assert fk.compare_models(plain, Prompted(plain, False), [batch]).layers_b == ["inner.pooler", "last"]
    with pytest.raises(ValueError, match="no mask fits"):
        fk.compare_models(plain, Prompted(plain, False), [batch], layers_b="inner.blocks.0")


def test_a_layer_that_serves_in_some_batches_only():
    class Shortens(nn.Module):
        def __init__(self):
            super().__init__()
            self.whole, self.short = nn.Tanh(), nn.Identity()

        def forward(self, x, attention_mask):
            return self.short(self.whole(x)[:, :4])

    batches = [{"x": torch.randn(8, count, 5), "attention_mask": MASK[:, :count]} for count in (4, 6)]
    with pytest.warns(UserWarning, match="short"):
        assert fk.compare_models(Shortens(), Shortens(), batches).matrix.shape == (1, 1)


@pytest.mark.filterwarnings("ignore:.*nested")
def test_torchs_encoder_and_decoder_of_one_length():
    model, (source, target) = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval(), torch.randn(2, 8, 6, 8)
    masks = {"src_key_padding_mask": ~MASK, "memory_key_padding_mask": ~MASK, "tgt_key_padding_mask": ~MASK.flip(0)}
    encoded, decoded = model.encoder(source, src_key_padding_mask=~MASK), model(source, target, **masks)
    found = fk.compare_models(
        model, model, [{"src": source, "tgt": target, **masks}], layers_a="encoder", layers_b="decoder"
    )
    assert_close(found.matrix[0, 0], fk.cka(plain_rows(encoded, MASK), plain_rows(decoded, MASK.flip(0))), 1e-4)


def real(*packages):
    return lambda test: pytest.mark.slow(pytest.mark.needs("transformers", *packages)(test))


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def bert():
    import transformers

    return transformers.BertModel(transformers.BertConfig(vocab_size=50, initializer_range=0.5, **SIZES)).eval()


def sentences(extra_padding=0):
    words = torch.randint(1, 50, (8, 6), generator=torch.Generator().manual_seed(0)) * MASK
    batch = {"input_ids": words, "attention_mask": MASK.long(), "token_type_ids": words % 2}
    return {name: functional.pad(tensor, (0, extra_padding)) for name, tensor in batch.items()}


@real("peft")
@pytest.mark.filterwarnings("ignore:Leaving out", "ignore:.*ids are not supported")
def test_peft():
    import peft

    plain, task = bert(), {"task_type": "FEATURE_EXTRACTION"}
    adapted = peft.get_peft_model(copy.deepcopy(plain), peft.LoraConfig(init_lora_weights=False, **task))
    merged = copy.deepcopy(adapted).merge_and_unload()
    for options in ({}, {"blocks": True}, {"layers_b": "encoder.layer.*.attention.self.query"}):
        assert_twins(merged, adapted, [sentences()], 1e-4, **options)
    prompted = peft.get_peft_model(copy.deepcopy(plain), peft.PromptTuningConfig(num_virtual_tokens=3, **task))
    for pool in (None, "tokens"):
        short, long = (
            fk.compare_models(plain, prompted, [sentences(extra)], blocks=True, pool=pool) for extra in (0, 20)
        )
        assert short.layers_b == short.layers_a
        assert_close(short.matrix, long.matrix, 1e-4)


@real("accelerate")
@pytest.mark.filterwarnings("ignore:Leaving out")
def test_accelerate(tmp_path):
    import accelerate

    plain = bert()
    assert_twins(plain, accelerate.disk_offload(copy.deepcopy(plain), tmp_path, "cpu"), [sentences()])


@real()
@pytest.mark.parametrize("decoder_tokens", [6, 4])
def test_t5(decoder_tokens):
    import transformers

    model = transformers.T5Model(
        transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    )
    batch, mask = sentences(), MASK.flip(0)[:, :decoder_tokens]
    batch |= {"decoder_input_ids": torch.randint(50, mask.shape), "decoder_attention_mask": mask.long()}
    del batch["token_type_ids"]
    output, cross = model.eval()(**batch), "decoder.block.0.layer.1.EncDecAttention.k"
    encoded = output.encoder_last_hidden_state
    rows = [plain_rows(output.last_hidden_state, mask), plain_rows(model.get_submodule(cross)(encoded), MASK)]
    found = fk.compare_models(model, model, [batch], layers_a="encoder", layers_b=["decoder", cross])
    assert_close(found.matrix, fk.cka_matrix([plain_rows(encoded, MASK)], rows), 1e-4)
    del batch["decoder_attention_mask"]
    with pytest.warns(UserWarning, match="decoder.block.0"):
        assert fk.compare_models(model, model, [batch], blocks=True).layers_a == ["encoder.block.0", "encoder.block.1"]


@real()
@pytest.mark.parametrize("tokens", [6, 17])  # the second is also the number of patches
def test_text_against_vision_on_one_batch(tokens):
    import transformers

    text, vision = bert(), transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=4, **SIZES))
    words, images = sentences(tokens - 6), {"pixel_values": torch.randn(8, 3, 16, 16)}
    expected = fk.compare_models(text, vision, [0], inputs=(lambda _: words, lambda _: images), blocks=True)
    assert_close(fk.compare_models(text, vision, [words | images], blocks=True).matrix, expected.matrix, 1e-6)
    config = transformers.CLIPConfig(
        text_config={"vocab_size": 50, **SIZES}, vision_config={"image_size": 16, "patch_size": 4, **SIZES}
    )
    clip, layers = (
        transformers.CLIPModel(config),
        {"layers_a": "vision_model.encoder.layers.*", "layers_b": "encoder.layers.*"},
    )
    found = fk.compare_models(clip, clip.vision_model, [words | images], **layers)
    assert_close(found.matrix.diagonal(), [1.0, 1.0], 1e-5)
