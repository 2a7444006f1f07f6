"""The models that are shipped, and how to build and feed each without a download."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from model_trials import MARKS, Build, Sample
from real_packages import resolve

NEUTRAL = {
    "torchvision": "pretrained weights progress weights_backbone pretrained_backbone dropout init_weights "
    "stochastic_depth_prob zero_init_residual trainable_backbone_layers transform_input",
    "timm": "pretrained checkpoint_path drop_rate drop_path_rate drop_connect_rate attn_drop_rate "
    "bn_momentum bn_eps scriptable exportable cache_dir img_size dynamic_img_size",
    "transformers": "*",
    "diffusers": "*",
}
_TORCHVISION = (
    "resnet18 resnet34 resnet50 resnet101 resnet152 resnext50_32x4d resnext101_32x8d wide_resnet50_2 "
    "wide_resnet101_2 alexnet vgg11 vgg13 vgg16 vgg19 vgg11_bn vgg16_bn vgg19_bn squeezenet1_0 squeezenet1_1 "
    "densenet121 densenet161 densenet169 densenet201 mobilenet_v2 mobilenet_v3_small mobilenet_v3_large "
    "shufflenet_v2_x1_0 efficientnet_b0 efficientnet_b1 efficientnet_b2 efficientnet_b3 efficientnet_b4 "
    "efficientnet_v2_s convnext_tiny convnext_small convnext_base vit_b_16 vit_b_32 vit_l_16 swin_t swin_b"
)
_TIMM = (
    "resnet18 resnet34 resnet50 resnet50d resnet101 resnext50_32x4d seresnext50_32x4d efficientnet_b0 "
    "efficientnet_b3 tf_efficientnet_b0 tf_efficientnet_b4 tf_efficientnetv2_s mobilenetv3_large_100 "
    "convnext_tiny convnext_base vit_tiny_patch16_224 vit_small_patch16_224 vit_base_patch16_224 "
    "vit_large_patch16_224 deit_tiny_patch16_224 deit_small_patch16_224 deit_base_patch16_224 "
    "swin_tiny_patch4_window7_224 swin_base_patch4_window7_224"
)
_CLASSES = {"num_classes": MARKS["num_classes"]}


def _first(make: Callable[[Any, int], Any]) -> Callable[[Any, int], dict[str, Any]]:
    """The input under the name of the forward's first parameter."""
    return lambda model, copies: {model.forward.__code__.co_varnames[1]: make(model, copies)}


def _tensor(*shape: int) -> Callable[[Any, int], dict[str, Any]]:
    return _first(lambda _, copies: torch.rand(2, *shape).requires_grad_().repeat(copies, *[1] * len(shape)))


def _boxes(has_masks: bool, copies: int) -> dict[str, Any]:
    target = {"boxes": torch.tensor([[4.0, 6.0, 50.0, 56.0]]), "labels": torch.tensor([1])}
    masks = {"masks": torch.ones(1, 64, 64, dtype=torch.uint8)} if has_masks else {}
    return {"targets": [{**target, **masks}] * 2 * copies}


def _detector(name: str) -> Sample:
    small: dict[str, Any] = {"weights_backbone": None, "num_classes": 3}
    small |= {} if name.startswith("ssd") else {"min_size": 64, "max_size": 64}
    if "rcnn" in name:
        small |= {"box_batch_size_per_image": 32, "rpn_post_nms_top_n_test": 2, "box_detections_per_img": 1}
    build = Build(
        partial(resolve(f"torchvision.models.detection.{name}"), **small),
        _first(lambda _, copies: [torch.rand(3, 64, 64), torch.rand(3, 64, 64)] * copies),
        partial(_boxes, name.startswith("mask")),
    )
    accepted = "num_classes min_size max_size box_score_thresh box_detections_per_img image_mean image_std"
    return Sample(
        (build,), positional="pretrained", accepted=accepted, marks={}, device="cpu", complete=False
    )


def torchvision() -> dict[str, Sample]:
    def classifier(name: str, side: int = 224, **more: Any) -> Sample:
        build = Build(partial(resolve(f"torchvision.models.{name}"), **_CLASSES), _tensor(3, side, side))
        defaults = {"num_classes": 1000, "aux_logits": True}
        return Sample((build,), positional="pretrained", accepted="num_classes", defaults=defaults, **more)

    samples = {f"models.{name}": classifier(name) for name in _TORCHVISION.split()}
    samples["models.inception_v3"] = classifier("inception_v3", 299, variants=({}, {"aux_logits": False}))
    for name in "fcn_resnet50 fcn_resnet101 deeplabv3_resnet50 deeplabv3_resnet101".split():
        make = partial(resolve(f"torchvision.models.segmentation.{name}"), weights_backbone=None, **_CLASSES)
        # Pretrained weights turn the auxiliary head on.
        builds = tuple(Build(partial(make, aux_loss=aux), _tensor(3, 65, 81)) for aux in (False, True))
        samples[f"models.segmentation.{name}"] = Sample(
            builds, positional="pretrained", accepted="num_classes aux_loss", defaults={"num_classes": 21}
        )
    for name in (
        "fasterrcnn_resnet50_fpn fasterrcnn_resnet50_fpn_v2 fasterrcnn_mobilenet_v3_large_fpn "
        "maskrcnn_resnet50_fpn maskrcnn_resnet50_fpn_v2 retinanet_resnet50_fpn fcos_resnet50_fpn"
    ).split():
        samples[f"models.detection.{name}"] = _detector(name)
    return samples


def timm() -> dict[str, Sample]:
    def create(name: str, **arguments: Any) -> Any:
        return resolve("timm.create_model")(name, **{**_CLASSES, "in_chans": MARKS["in_chans"], **arguments})

    def layer(
        name: str, signature: str, shape: tuple[int, ...], given: dict[str, Any], **more: Any
    ) -> Sample:
        build = Build(partial(resolve(f"timm.{name}"), **given), _tensor(*shape))
        return Sample((build,), positional=signature, accepted=signature, is_opened=False, **more)

    images = _tensor(MARKS["in_chans"], 224, 224)
    samples = {
        # The number of classes has no default here, since the tag of the weights may set it.
        f"models.{name}": Sample(
            (Build(partial(create, name), images),),
            ({}, {"num_classes": 0}, *([] if "vit" in name or "deit" in name else [{"features_only": True}])),
            "pretrained",
            "num_classes in_chans",
            {"features_only": False},
        )
        for name in _TIMM.split()
    }
    tokens, width = (7, 48), {"dim": 48, "num_heads": 2}
    samples["layers.DropPath"] = layer(
        "layers.DropPath", "drop_prob scale_by_keep", tokens, {"drop_prob": 0.1}
    )
    samples["layers.Mlp"] = layer(
        "layers.Mlp",
        "in_features hidden_features out_features act_layer norm_layer bias drop",
        tokens,
        {"in_features": 48, "out_features": 52},
        marks={52: "$out_features $in_features"},
    )
    samples["layers.PatchEmbed"] = layer(
        "layers.PatchEmbed",
        "img_size patch_size in_chans embed_dim norm_layer",
        (3, 224, 224),
        {"embed_dim": MARKS["embed_dim"]},
        defaults={"embed_dim": 768, "flatten": True, "bias": True},
    )
    for name, signature in (
        ("Attention", "dim num_heads qkv_bias qk_norm qk_scale attn_drop proj_drop norm_layer"),
        ("Block", "dim num_heads mlp_ratio qkv_bias qk_scale drop attn_drop drop_path act_layer norm_layer"),
    ):
        place = f"models.vision_transformer.{name}"
        samples[place] = layer(place, signature, tokens, width)
    for name in ("Mlp", "PatchEmbed", "DropPath"):
        samples[f"models.vision_transformer.{name}"] = samples[f"layers.{name}"]
    return samples


_TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_TINY |= {"vocab_size": MARKS["vocab_size"], "num_labels": MARKS["num_labels"], "pad_token_id": 0}
_DECODER = {"num_key_value_heads": 2, "head_dim": 8}
_STAGES = {"hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1]}
_PATCHES = {"image_size": 32, "patch_size": 16}
_CONFIGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("llama", "qwen2", "mistral", "gemma2"), _DECODER),
    **dict.fromkeys(("vit", "dinov2", "clip_vision_model"), _PATCHES),
    "t5": {"decoder_start_token_id": 0, "d_ff": 16},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2},
    "opt": {"word_embed_proj_dim": 16},
    "resnet": _STAGES,
    "convnext": _STAGES,
    "segformer": {**_STAGES, "num_attention_heads": [1, 1, 1, 1]},
}
_IMAGE_MODELS = ("vit", "dinov2", "clip_vision_model", "resnet", "convnext", "segformer")
# For each head: the architectures on which it is measured, and the shape of its labels after the batch.
_HEADS: dict[str, tuple[str, tuple[int, ...]]] = {
    "CausalLM": ("llama gpt2 qwen2 mistral gemma2 opt gpt_neox", (6,)),
    "MaskedLM": ("bert roberta distilbert", (6,)),
    "Seq2SeqLM": ("t5 bart", (4,)),
    "SequenceClassification": ("bert roberta distilbert gpt2 llama", ()),
    "TokenClassification": ("bert roberta distilbert", (6,)),
    "MultipleChoice": ("bert roberta", ()),
    "QuestionAnswering": ("bert roberta distilbert", ()),
    "ImageClassification": ("vit resnet convnext", ()),
    "SemanticSegmentation": ("segformer", (32, 32)),
}
_ENCODERS = {
    "BertModel": "bert",
    "RobertaModel": "roberta",
    "XLMRobertaModel": "xlm-roberta",
    "DistilBertModel": "distilbert",
    "GPT2Model": "gpt2",
    "LlamaModel": "llama",
    "T5EncoderModel": "t5",
    "CLIPTextModel": "clip_text_model",
    "CLIPVisionModel": "clip_vision_model",
    "ViTModel": "vit",
    "Dinov2Model": "dinov2",
}


def transformers() -> dict[str, Sample]:
    def build(class_name: str, kind: str, head: str = "") -> Build:
        def make() -> Any:
            config = resolve("transformers.AutoConfig").for_model(kind, **{**_TINY, **_CONFIGS.get(kind, {})})
            config.num_labels = 2 if head == "QuestionAnswering" else config.num_labels  # a start and an end
            cls = resolve(f"transformers.{class_name}")
            return cls.from_config(config) if class_name.startswith("Auto") else cls(config)

        def inputs(model: Any, copies: int) -> dict[str, Any]:
            if kind in _IMAGE_MODELS:
                return {"pixel_values": torch.cat([torch.rand(2, 3, 32, 32)] * copies)}
            ids = torch.randint(3, 50, (2, 3, 6) if head == "MultipleChoice" else (2, 6))
            return {"input_ids": torch.cat([ids] * copies)}

        def targets(copies: int) -> dict[str, Any]:
            names = ["start_positions", "end_positions"] if head == "QuestionAnswering" else ["labels"]
            return dict.fromkeys(names, torch.ones(2 * copies, *_HEADS[head][1], dtype=torch.long))

        return Build(make, inputs, targets if head else None)

    def sample(name: str, *builds: Build) -> Sample:
        return Sample(builds, device="cpu", is_opened=False, has_constants=False, complete=False, name=name)

    samples = {}
    for head, (kinds, _) in _HEADS.items():
        name = f"AutoModelFor{head}"
        samples[name] = sample(name, *(build(name, kind, head) for kind in kinds.split()))
    samples |= {name: sample(name, build(name, kind)) for name, kind in _ENCODERS.items()}
    kinds = "bert distilbert llama vit resnet"
    samples["AutoModel"] = sample("AutoModel", *(build("AutoModel", kind) for kind in kinds.split()))
    return samples


def diffusers() -> dict[str, Sample]:
    def sample(
        name: str, config: dict[str, Any], inputs: Callable[[], dict[str, Any]], **more: Any
    ) -> Sample:
        build = Build(partial(resolve(f"diffusers.{name}"), **config), lambda *_: inputs())
        return Sample((build,), device="cpu", is_opened=False, has_constants=False, complete=False, **more)

    def noisy() -> dict[str, Any]:
        return {"sample": torch.rand(2, 4, 8, 12), "timestep": torch.tensor([1, 2])}

    def blocks(down: str, up: str, count: int = 2) -> dict[str, Any]:
        kinds = {"down_block_types": [down] * count, "up_block_types": [up] * count}
        return {**kinds, "block_out_channels": [8] * count, "norm_num_groups": 2, "layers_per_block": 1}

    plain = {**blocks("DownBlock2D", "UpBlock2D"), "in_channels": 4}
    crossed = {**blocks("CrossAttnDownBlock2D", "CrossAttnUpBlock2D"), "cross_attention_dim": 8}
    images = partial(torch.rand, 2, 3, 18, 22)  # not a multiple of the stride, to show how sizes are rounded
    return {
        "UNet2DModel": sample("UNet2DModel", plain, noisy),
        "UNet2DConditionModel": sample(
            "UNet2DConditionModel", crossed, lambda: {**noisy(), "encoder_hidden_states": torch.rand(2, 5, 8)}
        ),
        "AutoencoderKL": sample(
            "AutoencoderKL",
            blocks("DownEncoderBlock2D", "UpDecoderBlock2D", 3),
            lambda: {"sample": images()},
            methods={"encode": images, "decode": partial(torch.rand, 2, 4, 4, 6)},
        ),
    }


SAMPLES: dict[str, Callable[[], dict[str, Sample]]] = {
    package.__name__: package for package in (torchvision, timm, transformers, diffusers)
}
