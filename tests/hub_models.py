"""Tiny detectors with random weights, saved as transformers saves them."""

import torch
import transformers

CLASSES = ['person', 'bicycle', 'car', 'bus', 'truck']
_RESNET = dict(embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1, 1, 1, 1], layer_type='basic')
_DECODER = dict(d_model=32, decoder_layers=2, decoder_ffn_dim=32, decoder_attention_heads=2, num_queries=12)
_ENCODER = dict(encoder_layers=1, encoder_ffn_dim=32, encoder_attention_heads=2)
_HYBRID = dict(
    **_DECODER,
    **_ENCODER,
    encoder_in_channels=[8, 16, 16],
    encoder_hidden_dim=32,
    decoder_in_channels=[32] * 3,
    num_denoising=4,
    initializer_range=0.2,
    backbone_config=dict(model_type='rt_detr_resnet', **_RESNET, out_indices=[2, 3, 4]),
)
_HGNET = dict(
    model_type='hgnet_v2',
    stem_channels=[3, 8, 8],
    stage_in_channels=[8, 8, 8, 16],
    stage_mid_channels=[4] * 4,
    stage_out_channels=[8, 8, 16, 16],
    hidden_sizes=[8, 8, 16, 16],
    stage_num_blocks=[1] * 4,
    stage_numb_of_layers=[1] * 4,
    out_indices=[2, 3, 4],
)
ARCHITECTURES = dict(
    detr=dict(**_DECODER, **_ENCODER, init_std=0.2, backbone_config=dict(model_type='resnet', **_RESNET)),
    rt_detr=_HYBRID,
    rt_detr_v2=_HYBRID,
    d_fine=dict(_HYBRID, backbone_config=_HGNET, lqe_hidden_dim=8),
    yolos=dict(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        image_size=[64, 96],
        num_detection_tokens=12,
        initializer_range=0.2,
    ),
)


def measure_next_batch(model):
    """Without statistics D-FINE's random features vanish, all positions tie, and rounding picks the queries."""

    def measure_once(norm, inputs):
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.copy_(inputs[0].var((0, 2, 3)))
        norm._forward_pre_hooks.clear()

    for norm in (module for module in model.modules() if hasattr(module, 'running_var')):
        norm.register_forward_pre_hook(measure_once)


def save_model(kind, folder, has_statistics=False):
    """Its image processor leaves an image of 96 x 64 at that size."""
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[kind](**ARCHITECTURES[kind], id2label=dict(enumerate(CLASSES)))
    model = transformers.AutoModelForObjectDetection.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():  # some start at zero, which would make all boxes alike
            if weight.ndim > 1 and not weight.any():
                weight.normal_(std=0.1)
        if has_statistics:
            measure_next_batch(model)
            model.eval()(torch.rand(4, 3, 64, 96))
    model.save_pretrained(folder)
    if kind in ('detr', 'yolos'):
        processor = transformers.DetrImageProcessor if kind == 'detr' else transformers.YolosImageProcessor
        processor(size=dict(shortest_edge=64, longest_edge=96)).save_pretrained(folder)
    else:
        transformers.RTDetrImageProcessor(size=dict(height=64, width=96)).save_pretrained(folder)
    return folder


def their_detections(folder, image, **options):
    """What transformers itself finds in an RGB image, the surest first, with the boxes cut to the image."""
    model = transformers.AutoModelForObjectDetection.from_pretrained(folder, use_kernels=False).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    with torch.no_grad():
        outputs = model(**processor(images=image, return_tensors='pt', **options))
    (found,) = processor.post_process_object_detection(outputs, threshold=-1, target_sizes=[image.shape[:2]])
    order, corner = found['scores'].argsort(descending=True, stable=True), torch.tensor(image.shape[1::-1] * 2)
    names = [model.config.id2label[label] for label in found['labels'][order].tolist()]
    return found['boxes'][order].clamp(min=0).minimum(corner), found['scores'][order], names


def save_open_vocabulary_model(kind, folder):
    torch.manual_seed(0)
    small = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    if kind == 'grounding-dino':
        # It tells the parts of a prompt by BERT's numbers for [CLS], [SEP] and the full stop.
        special = {
            0: '[PAD]',
            100: '[UNK]',
            101: '[CLS]',
            102: '[SEP]',
            103: '[MASK]',
            1012: '.',
            5: 'car',
            6: 'traffic',
            7: 'cone',
        }
        tokenizer = transformers.BertTokenizer({special.get(id_, f'[unused{id_}]'): id_ for id_ in range(1030)})
        backbone = dict(
            model_type='swin', embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2, out_indices=[1, 2]
        )
        text = dict(small, model_type='bert', vocab_size=1030)
        parts = dict(_DECODER, **_ENCODER, backbone_config=backbone, text_config=text, num_feature_levels=2)
        config = transformers.GroundingDinoConfig(**parts)
        images = transformers.GroundingDinoImageProcessor(size=dict(shortest_edge=64, longest_edge=96))
        processor = transformers.GroundingDinoProcessor(images, tokenizer)
    else:
        letters = [letter + end for end in ('', '</w>') for letter in 'abcdefghijklmnopqrstuvwxyz']
        words = {word: id_ for id_, word in enumerate(['!', *letters, '<|startoftext|>', '<|endoftext|>'])}
        tokenizer = transformers.CLIPTokenizer(words, [], pad_token='!', model_max_length=32)
        text = dict(small, vocab_size=len(words), max_position_embeddings=32)
        vision = dict(small, image_size=64, patch_size=16)
        config = transformers.CONFIG_MAPPING[kind](text_config=text, vision_config=vision, projection_dim=32)
        name = dict(owlvit='OwlViT', owlv2='Owlv2')[kind]
        images = getattr(transformers, f'{name}ImageProcessor')(size=dict(height=64, width=64))
        processor = getattr(transformers, f'{name}Processor')(images, tokenizer)
    model = transformers.AutoModelForZeroShotObjectDetection.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():  # or the scores would all be 0 or 1
            weight.normal_(std=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def their_prompted_detections(folder, image, names):
    """As ``their_detections``, with labels. Grounding DINO's is that of the word which a box scores highest on."""
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folder, use_kernels=False).eval()
    processor = transformers.AutoProcessor.from_pretrained(folder)
    is_dino = model.config.model_type == 'grounding-dino'
    inputs = processor(
        images=image, text=[names if is_dino else [f'a photo of a {name}' for name in names]], return_tensors='pt'
    )
    with torch.no_grad():
        outputs = model(**inputs)
    if is_dino:
        words = processor.tokenizer.convert_ids_to_tokens(inputs.input_ids[0])
        owners = [next((label for label, name in enumerate(names) if word in name.split()), None) for word in words]
        outputs.logits[..., [at for at, owner in enumerate(owners) if owner is None]] = -torch.inf
    (found,) = processor.post_process_grounded_object_detection(outputs, threshold=-1, target_sizes=[image.shape[:2]])
    labels = [owners[at] for at in outputs.logits[0].argmax(1)] if is_dino else found['labels'].tolist()
    order, corner = found['scores'].argsort(descending=True, stable=True), torch.tensor(image.shape[1::-1] * 2)
    return found['boxes'][order].clamp(min=0).minimum(corner), found['scores'][order], [labels[at] for at in order]
