"""Detectors that are told in words what to find: OWL-ViT, OWLv2 and Grounding DINO of ``transformers``."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from mmclad.boxes import Boxes
from mmclad.config.options import entries
from mmclad.deploy.models import Model, pixels_of
from mmclad.engine.distributed import Ranks
from mmclad.errors import InputError, as_input_error
from mmclad.files import read_json
from mmclad.models.hub.architecture import quietly
from mmclad.models.weights import HubAddress, file_beside, locate, pinned

_GROUNDING_DINO = 'grounding-dino'
# The score from which each kind's boxes are usually kept.
EVEN_ODDS = {'owlvit': 0.15, 'owlv2': 0.25, _GROUNDING_DINO: 0.35}
_MOST_BOXES = 100
_MOST_TOKENS = 256  # Grounding DINO reads no more


class OpenVocabularyModel(Model):
    """Such a model, with a prompt for each of some classes. It is loaded when it first has to predict."""

    def __init__(self, name: str, source: str, classes: Sequence[str]) -> None:
        """``source`` is a Hub address or a folder."""
        file = file_beside(source, 'config.json')
        config = read_json(file)
        for keys, value in entries(config):
            is_kernel = str(keys[-1]).endswith('_implementation') and '/' in str(value)
            if is_kernel or (keys[-1] in ('backbone', 'quantization_config') and value):
                raise InputError(f'The config of {name} has a {keys[-1]}, for which transformers would fetch more.')
        self.name = name
        self.classes = list(classes)
        self._source = pinned(source, file)
        self._kind = config['model_type']
        self._words = [' '.join(re.split(r'[\s_.]+', name.lower())).strip() for name in classes]

    @property
    def even_odds_at(self) -> float:
        return EVEN_ODDS[self._kind]

    @property
    def recipe(self) -> str:
        return repr((self.identity, self._source, self._words))

    @torch.inference_mode()
    def __call__(self, images: Sequence[np.ndarray]) -> list[Boxes]:
        return [self._boxes(pixels_of(image)) for image in images]

    def _boxes(self, image: np.ndarray) -> Boxes:
        network, processor = self._loaded
        text, tokens = self._prompt
        pixels = processor.image_processor(images=image, input_data_format='channels_last', return_tensors='pt')
        outputs = network(**text, **pixels.to(network.device))
        scores = outputs.logits[0].float().sigmoid().cpu()
        best, labels = torch.stack([scores[:, columns].amax(1) for columns in tokens], dim=1).max(1)
        centres, sizes = outputs.pred_boxes[0].float().cpu().chunk(2, dim=1)
        size = image.shape[1::-1] * 2
        unit = max(size) if self._kind == 'owlv2' else np.array(size)  # OWLv2 pads an image to a square
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1).numpy() * unit
        return Boxes(corners.clip(0, size), best.numpy(), labels.numpy()).surest_first()[:_MOST_BOXES]

    @cached_property
    def _prompt(self) -> tuple[Any, list[list[int]]]:
        """The text as the network takes it, and the columns of its scores that stand for each class."""
        network, processor = self._loaded
        if self._kind != _GROUNDING_DINO:
            queries = [f'a photo of a {words}' for words in self._words]
            most = network.config.text_config.max_position_embeddings
            text = processor.tokenizer(
                queries, padding='max_length', max_length=most, truncation=True, return_tensors='pt'
            )
            return text.to(network.device), [[label] for label in range(len(queries))]
        text = processor.tokenizer(''.join(f'{words}. ' for words in self._words).strip(), return_tensors='pt')
        if text.input_ids.shape[1] > _MOST_TOKENS:
            raise InputError(f'The names of the classes are too long for {self.name}. Give it fewer, with --classes.')
        starts = np.cumsum([0, *(len(words) + 2 for words in self._words)]).tolist()
        spans = (range(start, start + len(words)) for start, words in zip(starts, self._words, strict=False))
        return text.to(network.device), [sorted({*map(text.char_to_token, span)} - {None}) for span in spans]

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        locate(self._source)  # its messages name the cause, where the weights cannot be had
        place: dict[str, Any] = dict(pretrained_model_name_or_path=self._source, trust_remote_code=False)
        if '://' in self._source:
            address = HubAddress.parse(self._source)
            place.update(pretrained_model_name_or_path=address.repository, revision=address.revision)
        with quietly() as transformers, as_input_error(f'Cannot load {self.name}'):
            processor = transformers.AutoProcessor.from_pretrained(**place)
            network = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(
                **place, use_safetensors=True, use_kernels=False
            )
        return network.eval().to(Ranks('none').device), processor
